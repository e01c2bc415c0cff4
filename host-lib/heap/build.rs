//! Links the unwinder in. A preloaded library that needed the system's libgcc_s would load it before the
//! newer one that a conda or wheel library brings.

fn main() {
    println!("cargo::rustc-link-lib=static:-bundle=gcc_eh");
}
