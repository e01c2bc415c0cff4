//! Sends the layer's calls of libibverbs to `src/verbs.rs`.

macro_rules! functions {
    ($($name:ident)*) => {
        const FUNCTIONS: &[&str] = &[$(stringify!($name)),*];
    };
}
include!("src/verbs_functions.rs");

fn main() {
    // A preloaded library that needed the system's libgcc_s would load it before the newer one that a conda or
    // wheel library brings.
    println!("cargo::rustc-link-lib=static:-bundle=gcc_eh");
    FUNCTIONS.iter().for_each(|name| println!("cargo::rustc-link-arg-cdylib=-Wl,--wrap={name}"));
}
