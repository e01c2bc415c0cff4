//! Runs one unmodified OpenCL kernel across the devices of a team's ranks.
//!
//! Rank 0 holds the data. The index range is cut, along its last dimension, into *waves*, and each wave
//! is divided among the devices by the speed that each showed in earlier ones. While a device works on
//! one wave, the agents bring it the next and take away the last.
//!
//! The kernel sees its usual global ids, but `get_group_id` and `get_global_size` describe only its
//! device's part. Every device allocates each array whole.

mod argument;
mod array;
mod device;
mod division;
mod kernel;

pub use argument::Argument;
pub use device::{Device, Lane, Mark};
pub use kernel::Kernel;
