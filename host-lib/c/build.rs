use std::path::PathBuf;

/// The interface only ever grows, so the number stays.
const SONAME: &str = "libdpucoll.so.0";

fn main() {
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,{SONAME}");
    // A program that is linked in the build's folder looks for that name there.
    let scratch = PathBuf::from(std::env::var_os("OUT_DIR").unwrap_or_default());
    if let Some(built) = scratch.ancestors().nth(3) {
        let _ = std::os::unix::fs::symlink("libdpucoll.so", built.join(SONAME));
    }
}
