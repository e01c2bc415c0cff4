//! Schedules: what one agent does for one operation. Nothing here does I/O.
//!
//! An algorithm describes *flows*. A flow is a run of elements that all take the same steps: read,
//! reduce, send, receive and write. It has the same id and count on every node that it touches, and
//! the data path repeats its steps for each *chunk* of it. Lowering then turns steps into instructions
//! that suit the way each buffer is reached. A *batch* is a flow of one chunk that carries many small blocks.

mod algorithms;
mod builder;
mod climbing;
mod compression;
pub mod cost;
mod hardware;
mod helpers;
mod levels;
mod lower;
mod program;
mod routes;
mod select;
mod striping;
mod topology;

pub use builder::{Side, Span};
pub use hardware::{Hardware, Placement, Processor};
pub use helpers::{Helpers, Tree};
pub use program::{Action, Instruction, Place, Program, Routine};
pub use select::{Choice, Overrides, Tuning};
pub use striping::MOST_CHUNKS;
pub use topology::{NodeId, Topology};

#[cfg(test)]
mod checker;
#[cfg(test)]
mod specification;
#[cfg(test)]
mod tests;
