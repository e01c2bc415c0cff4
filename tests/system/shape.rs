//! Holds the code to its shape: imports point one way, and the protocol touches nothing.

use dpucoll_tests::process::source;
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

fn sources(path: &Path) -> Vec<(PathBuf, String)> {
    if !path.is_dir() {
        return vec![(path.to_owned(), std::fs::read_to_string(path).unwrap())];
    }
    std::fs::read_dir(path).unwrap().flat_map(|entry| sources(&entry.unwrap().path())).collect()
}

/// A layer is one file or a folder.
fn layer(name: &str) -> Vec<(PathBuf, String)> {
    let folder = source("dpu-agent/src").join(name);
    sources(&Some(folder.with_extension("rs")).filter(|file| file.exists()).unwrap_or(folder))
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

/// The files that a file's `use` lines name, by module or by a type that its crate's root exports.
fn imports(root: &Path, file: &Path, text: &str) -> BTreeSet<PathBuf> {
    let words = |text: &str| -> Vec<String> {
        text.split(|c: char| !c.is_alphanumeric() && c != '_').map(String::from).collect()
    };
    let paths = |text: &str, start| -> Vec<_> {
        text.split(start).skip(1).filter_map(|rest| rest.split(';').next().map(words)).collect()
    };
    let exports = paths(&std::fs::read_to_string(root.join("lib.rs")).unwrap(), "\npub use ");
    let mut files = BTreeSet::new();
    for (start, base) in [("\nuse crate::", root), ("\nuse super::", file.parent().unwrap())] {
        for path in paths(text, start) {
            let folder = path.iter().fold(base.to_owned(), |folder, word| {
                Some(folder.join(word)).filter(|inner| inner.is_dir()).unwrap_or(folder)
            });
            let exporter = |word: &String| {
                exports
                    .iter()
                    .find(|export| path[0].is_empty() && !word.is_empty() && export.contains(word))
            };
            let modules = path.iter().map(|word| exporter(word).map_or(word, |export| &export[0]));
            files.extend(modules.map(|module| folder.join(format!("{module}.rs"))));
        }
    }
    files
}

#[test]
fn files_import_each_other_in_no_circle() {
    for root in ["dpu-agent/src", "host-lib/src", "host-lib/mpi/src"].map(source) {
        let mut left: BTreeMap<_, _> = sources(&root)
            .into_iter()
            .map(|(file, text)| (file.clone(), imports(&root, &file, &text)))
            .collect();
        while let Some(file) = left
            .keys()
            .find(|file| left[*file].iter().all(|used| used == *file || !left.contains_key(used)))
        {
            left.remove(&file.clone());
        }
        assert!(left.is_empty(), "these are in a circle, or import one: {:?}", left.keys());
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
