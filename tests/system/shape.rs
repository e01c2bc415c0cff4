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
        let is_source = path.extension().is_some_and(|own| own == "rs" || own == "py");
        return if is_source {
            vec![(path.to_owned(), std::fs::read_to_string(path).unwrap())]
        } else {
            Vec::new()
        };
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
            // An export is `module::Name` or `folder::module::Name`.
            let exported = |export: &Vec<String>| {
                [root.join(&export[0]), root.join(&export[0]).join(&export[2])]
            };
            let modules = path.iter().flat_map(|word| {
                exporter(word).map_or_else(|| [(); 2].map(|()| folder.join(word)), exported)
            });
            files.extend(modules.map(|module| module.with_extension("rs")));
        }
    }
    files
}

#[test]
fn files_import_each_other_in_no_circle() {
    for root in [
        "common/src",
        "dpu-agent/src",
        "host-lib/src",
        "host-lib/c/src",
        "host-lib/mpi/src",
        "host-lib/python/src",
    ]
    .map(source)
    {
        let all = sources(&root).into_iter();
        assert_no_circle(
            all.map(|(file, text)| (file.clone(), imports(&root, &file, &text))).collect(),
        );
    }
}

#[test]
fn the_python_packages_modules_import_each_other_in_no_circle() {
    let package = source("host-lib/python/package/dpucoll");
    let imported = |(file, text): (PathBuf, String)| {
        let module = |line: &str| {
            let (name, items) = line.trim().strip_prefix("from .")?.split_once(" import ")?;
            let (folder, name) =
                name.strip_prefix('.').map_or((file.parent()?, name), |name| (&package, name));
            let names = if name.is_empty() { items } else { name };
            Some(
                names.split(", ").map(|name| folder.join(format!("{name}.py"))).collect::<Vec<_>>(),
            )
        };
        (file.clone(), text.lines().filter_map(module).flatten().collect())
    };
    assert_no_circle(sources(&package).into_iter().map(imported).collect());
}

fn assert_no_circle(mut left: BTreeMap<PathBuf, BTreeSet<PathBuf>>) {
    assert!(left.values().flatten().any(|used| left.contains_key(used)));
    while let Some(file) = left
        .keys()
        .find(|file| left[*file].iter().all(|used| used == *file || !left.contains_key(used)))
    {
        left.remove(&file.clone());
    }
    assert!(left.is_empty(), "these are in a circle, or import one: {:?}", left.keys());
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
        let text = if file.ends_with("examples.rs") { "" } else { &text };
        assert_eq!(banned.iter().find(|word| text.contains(**word)), None, "in {}", file.display());
    }
}
