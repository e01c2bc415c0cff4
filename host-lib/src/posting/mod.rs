//! From a call to a descriptor on the agent's ring.

pub mod chain;
pub mod collective;
pub mod combining;
pub mod operation;
pub mod persistent;
pub mod prepare;
pub mod queue;
pub mod triggered;
