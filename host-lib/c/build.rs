fn main() {
    // The interface only ever grows, so the name carries no version.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libdpucoll.so");
}
