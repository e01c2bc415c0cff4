//! Sends the layer's calls of libibverbs to `src/verbs.rs`.

macro_rules! functions {
    ($($name:ident)*) => {
        const FUNCTIONS: &[&str] = &[$(stringify!($name)),*];
    };
}
include!("src/verbs_functions.rs");

fn main() {
    // As in the heap layer, and for the same reason.
    println!("cargo::rustc-link-lib=static:-bundle=gcc_eh");
    FUNCTIONS.iter().for_each(|name| println!("cargo::rustc-link-arg-cdylib=-Wl,--wrap={name}"));
}
