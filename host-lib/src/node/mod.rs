//! The node engine: collectives that a team's ranks on one node do themselves, through a segment that they share.
//!
//! A collective is a few *rounds*. In each, a rank copies a *piece* of its input into the segment and raises its
//! *flag*; once all flags are up, it copies or reduces what it needs from the others' pieces. The first round's flags
//! also carry the calls' signatures, so nobody uses a piece before all are known to agree.
//!
//! | Module | Job |
//! |---|---|
//! | `layout`, `tree`, `flags`, `gate`, `plan`, `exchange` | The protocol. It acts only through a `Machine`, so loom and the simulator run it too. |
//! | `sharing`, `segment`, `rooms`, `mover`, `distance`, `reach` | The real memory |
//! | `local_team`, `work`, `watch` | A rank's place in a team, one operation of its, and deaths and timeouts |
//! | `pool` | A small posted allreduce across nodes |
//! | `route` | Who does the work |

#![allow(missing_docs)]

mod distance;
mod exchange;
mod flags;
mod gate;
mod layout;
mod local_team;
mod machine;
mod mover;
mod plan;
mod pool;
mod reach;
mod rooms;
pub mod route;
mod segment;
mod sharing;
#[cfg(test)]
mod tests;
mod tree;
mod watch;
mod work;

pub use flags::Wish;
pub use layout::MAX_RANKS;
pub use local_team::{Entrance, LocalTeam, Ticket};
pub use mover::Buffers;
pub use plan::Plan;
pub use pool::Pool;
pub use reach::is_host_memory;
pub use segment::{Segment, pull_from};
pub use sharing::Sharing;
pub use watch::{SharedName, Timeout, Witness};
pub use work::{Outcome, Task, Work};
