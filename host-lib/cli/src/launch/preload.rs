//! The layers that a program is started with.

use anyhow::{Context, Result, ensure};
use std::ffi::OsString;
use std::path::PathBuf;

pub type Variables = Vec<(&'static str, OsString)>;

fn find(name: &str) -> Result<PathBuf> {
    let own = std::env::current_exe().context("cannot find this program's file")?;
    let places = [own.with_file_name(name), own.with_file_name("../lib/dpucoll").join(name)];
    let layer = places.iter().find(|place| place.exists()).with_context(|| {
        format!("{} is missing; `cargo build --release --workspace` makes it", places[0].display())
    })?;
    ensure!(
        !layer.to_string_lossy().contains([' ', ':']),
        "the loader cannot preload {layer:?}; move it to a path with no space or colon"
    );
    Ok(layer.clone())
}

fn joined(parts: impl IntoIterator<Item = OsString>) -> OsString {
    parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join(":".as_ref())
}

/// Ours come after whatever is preloaded already, so that a profiler or another allocator stays in front.
pub fn variables(mpi: bool) -> Result<Variables> {
    let mut layers = Vec::new();
    if mpi {
        layers.push(find("libdpucoll_mpi.so")?.into_os_string());
    }
    // The command alone, as `cargo install` gives it, works without this one.
    if dpucoll_common::heap::is_wanted()? {
        layers.extend(find("libdpucoll_heap.so").map(PathBuf::into_os_string));
    }
    let present = std::env::var_os("LD_PRELOAD").unwrap_or_default();
    layers.retain(|layer| !present.to_string_lossy().contains(&*layer.to_string_lossy()));
    if layers.is_empty() {
        return Ok(Vec::new());
    }
    // AddressSanitizer refuses to follow another library, though ours pass every allocation on to it.
    let sanitizer =
        ["verify_asan_link_order=0".into(), std::env::var_os("ASAN_OPTIONS").unwrap_or_default()];
    Ok(vec![
        ("LD_PRELOAD", joined([present].into_iter().chain(layers))),
        ("ASAN_OPTIONS", joined(sanitizer)),
    ])
}
