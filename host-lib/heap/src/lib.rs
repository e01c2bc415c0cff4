//! A preloaded layer that lets the agent reach `malloc` memory as directly as a library buffer.
//!
//! glibc still makes every allocation, and the program gets glibc's own pointers. `allocation` notes
//! each large one as a *block*, and so knows its lifetime. When collectives keep using a block, the
//! pages that they use are *moved*: copied into a sealed memory file, which is mapped in their place.
//! `mappings` and `fork` keep that from showing, and `lending` is what the host library calls.
#![deny(clippy::unwrap_used, clippy::expect_used)]

#[macro_use]
mod next;
mod allocation;
mod block;
mod blocks;
mod fork;
mod lending;
mod mappings;
mod pages;
mod start;
