//! Deaths, timeouts and their errors, and the way to a team of the survivors.

pub mod causes;
pub mod deaths;
pub mod disowning;
pub mod election;
pub mod roll_call;
pub mod shrinking;
