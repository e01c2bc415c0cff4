//! The MPI layer, which a program is started with.

use anyhow::{Context, Result, ensure};
use std::ffi::OsString;
use std::path::PathBuf;

pub type Variables = Vec<(&'static str, OsString)>;

pub fn layer() -> Result<PathBuf> {
    let name = "libdpucoll_mpi.so";
    let own = std::env::current_exe().context("cannot find this program's file")?;
    let places = [own.with_file_name(name), own.with_file_name("../lib/dpucoll").join(name)];
    let layer = places.iter().find(|place| place.exists()).with_context(|| {
        format!(
            "{} is missing, so `--mpi` cannot work; `cargo build --release --workspace` makes it",
            places[0].display()
        )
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

/// Ours comes after whatever is preloaded already, so that a profiler stays in front.
pub fn variables() -> Result<Variables> {
    let layer = layer()?.into_os_string();
    let present = std::env::var_os("LD_PRELOAD").unwrap_or_default();
    if present.to_string_lossy().contains(&*layer.to_string_lossy()) {
        return Ok(Vec::new());
    }
    // AddressSanitizer refuses to follow another library, though ours stands in front of no allocator.
    let sanitizer =
        ["verify_asan_link_order=0".into(), std::env::var_os("ASAN_OPTIONS").unwrap_or_default()];
    Ok(vec![("LD_PRELOAD", joined([present, layer])), ("ASAN_OPTIONS", joined(sanitizer))])
}
