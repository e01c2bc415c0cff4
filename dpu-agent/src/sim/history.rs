//! What the ranks saw, and what must be true of all of that together.

use super::scenario::{Fault, Scenario};
use dpucoll_common::{Error, ErrorKind};

/// What one rank learnt as a team shrank.
pub struct Shrunk {
    pub rank: usize,
    /// Tells the team that shrank from others.
    pub team: u64,
    /// Tells the survivors, and what they had completed, from any others.
    pub outcome: u64,
    pub size: usize,
}

#[derive(Default)]
pub struct History {
    /// Each rank's first.
    pub errors: Vec<(usize, Error)>,
    /// One of them came from a child, whose rank then fails the parent by shrinking it.
    pub has_child_failed: bool,
    /// Ranks that ended without freeing their team, which no agent can tell from a death.
    pub ended: Vec<usize>,
    pub shrinks: Vec<Shrunk>,
    /// The ranks that the others went on without.
    pub excluded: Vec<usize>,
    /// Those whose results were checked.
    pub operations: u64,
}

impl History {
    /// `faults` are those of the scenario that came before the ranks had finished.
    pub fn check(
        &self,
        scenario: &Scenario,
        faults: &[&Fault],
        is_alive: impl Fn(usize) -> bool,
    ) -> Result<(), String> {
        let deceives = faults.iter().any(|fault| fault.deceives());
        let may_time_out = scenario.timeout_ms > 0 && !faults.is_empty();
        let causes = faults.iter().filter(|fault| fault.is_death()).count()
            + scenario.mismatch.iter().count();
        let is_secondary = |error: &Error| {
            let has_ended = error.rank().is_some_and(|rank| self.ended.contains(&(rank as usize)));
            self.has_child_failed && causes > 0 && (error.kind() == ErrorKind::Aborted || has_ended)
        };
        let mut errors =
            self.errors.iter().filter(|(rank, error)| is_alive(*rank) && !is_secondary(error));
        match (causes, errors.next()) {
            _ if deceives || may_time_out => {}
            (0, Some((rank, error))) => {
                return Err(format!("nothing went wrong, yet rank {rank} got: {error}"));
            }
            (1, Some((rank, error)))
                if scenario.mismatch.is_some() && error.kind() != ErrorKind::Mismatch =>
            {
                return Err(format!("calls disagreed, yet rank {rank} got: {error}"));
            }
            (1, Some((first, own))) => {
                if let Some((other, theirs)) =
                    errors.find(|(_, theirs)| !name_the_same([own, theirs], scenario))
                {
                    return Err(format!(
                        "rank {first} got \"{own}\", and rank {other} \"{theirs}\""
                    ));
                }
            }
            _ => {}
        }
        if deceives {
            return Ok(());
        } else if let Some(rank) = self.excluded.first() {
            return Err(format!("the others went on without rank {rank}, which they could reach"));
        }
        let mut firsts = std::collections::BTreeMap::new();
        for own in &self.shrinks {
            let first: &Shrunk = firsts.entry(own.team).or_insert(own);
            if first.outcome != own.outcome {
                return Err(format!(
                    "ranks {} and {} shrank to different teams",
                    first.rank, own.rank
                ));
            }
        }
        let left = scenario.node_of.len() - 1;
        let have_all_shrunk =
            self.shrinks.len() == left && self.shrinks.iter().all(|own| own.size == left);
        let have_all_reduced = self.operations == 2 * left as u64 + 1;
        match !scenario.is_plain || (have_all_shrunk && have_all_reduced) {
            true => Ok(()),
            false => Err(format!(
                "{} ranks shrank, and {} results came",
                self.shrinks.len(),
                self.operations
            )),
        }
    }
}

/// Calls that disagree are found between different pairs, and an agent is named by any of its ranks, or none.
fn name_the_same([a, b]: [&Error; 2], scenario: &Scenario) -> bool {
    let node = |rank: u32| scenario.node_of.get(rank as usize);
    let are_alike = |(first, second): (u32, u32)| match a.kind() {
        ErrorKind::Mismatch => true,
        ErrorKind::NodeLost => node(first) == node(second),
        _ => first == second,
    };
    a.kind() == b.kind() && a.rank().zip(b.rank()).is_none_or(are_alike)
}

/// Forming a team, and then failing, shrinking and leaving it, each take n log n notices of a few hundred bytes.
pub fn check_growth(phases: [(u64, u64); 2], nodes: u64) -> Result<(), String> {
    let most = 16 * nodes * u64::from(nodes.ilog2() + 1);
    match phases.iter().find(|(count, bytes)| *count > most || *bytes > 200 * most) {
        Some((count, bytes)) => {
            Err(format!("{nodes} nodes sent {count} notices of {bytes} bytes in all"))
        }
        None => Ok(()),
    }
}
