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
        let mut errors = self.errors.iter().filter(|(rank, _)| is_alive(*rank));
        match (causes, errors.next()) {
            _ if deceives || may_time_out => {}
            (0, Some((rank, error))) => {
                return Err(format!("nothing went wrong, yet rank {rank} got: {error}"));
            }
            (1, Some((first, own))) => {
                if let Some((other, theirs)) =
                    errors.find(|(_, theirs)| !name_the_same(own, theirs))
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

/// Calls that disagree are found between different pairs, and a meeting's agent is named by its address alone.
fn name_the_same(a: &Error, b: &Error) -> bool {
    let blame_alike = a.rank().zip(b.rank()).is_none_or(|(a, b)| a == b);
    a.kind() == b.kind() && (blame_alike || a.kind() == ErrorKind::Mismatch)
}
