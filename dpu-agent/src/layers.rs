//! Holds the agent to its shape: imports point one way, and the protocol touches nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

/// Each may use only those before it.
const LAYERS: [&str; 13] = [
    "wire",
    "schedule",
    "settings",
    "protocol",
    "transfer",
    "host",
    "fabric",
    "sessions",
    "datapath",
    "telemetry",
    "driver",
    "control",
    "sim",
];

fn sources(folder: &Path) -> Vec<(PathBuf, String)> {
    let read = |path: PathBuf| match path.is_dir() {
        true => sources(&path),
        false => vec![(path.clone(), std::fs::read_to_string(path).unwrap())],
    };
    std::fs::read_dir(folder).unwrap().flat_map(|entry| read(entry.unwrap().path())).collect()
}

fn layer(name: &str) -> Vec<(PathBuf, String)> {
    sources(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src").join(name))
}

/// The word after each `prefix`.
fn named<'a>(text: &'a str, prefix: &'a str) -> impl Iterator<Item = &'a str> {
    text.split(prefix)
        .skip(1)
        .filter_map(|rest| rest.split(|c: char| !c.is_alphanumeric() && c != '_').next())
}

#[test]
fn a_layer_uses_only_those_before_it() {
    for (index, name) in LAYERS.into_iter().enumerate() {
        for (file, text) in layer(name) {
            let later = named(&text, "crate::").find(|used| LAYERS[index + 1..].contains(used));
            assert_eq!(later, None, "in {}", file.display());
        }
    }
}

#[test]
fn the_files_of_a_layer_import_each_other_in_no_circle() {
    for name in LAYERS {
        let imports = |(file, text): (PathBuf, String)| {
            let used =
                named(&text, "use super::").map(|used| file.with_file_name(format!("{used}.rs")));
            (file.clone(), used.collect::<BTreeSet<_>>())
        };
        let mut left: BTreeMap<_, _> = layer(name).into_iter().map(imports).collect();
        while let Some(file) =
            left.keys().find(|file| left[*file].iter().all(|used| !left.contains_key(used)))
        {
            left.remove(&file.clone());
        }
        assert!(left.is_empty(), "{:?}", left.keys());
    }
}

#[test]
fn the_protocol_has_no_io_clock_thread_or_random_source() {
    let banned = [
        "::now(",
        ".elapsed(",
        "std::net",
        "std::io",
        "std::fs",
        "std::thread",
        "tokio",
        "rustix",
        "random(",
        "tracing",
    ];
    for (file, text) in ["wire", "protocol"].into_iter().flat_map(layer) {
        assert_eq!(banned.iter().find(|word| text.contains(**word)), None, "in {}", file.display());
    }
}
