//! MPI's functions, as this layer defines them.

mod collectives;
mod completion;
mod constructors;
mod lifecycle;
mod memory;
mod point_to_point;
mod recent;
mod routing;
