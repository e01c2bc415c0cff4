//! What the whole-system tests share.

pub mod case;
pub mod cluster;
pub mod process;
pub mod reference;
