//! A team in every phase of its life: the table of them, its ranks on this node, and its other nodes.

pub mod formed;
pub mod members;
pub mod peers;
pub mod team;
pub mod teams;
