//! Who holds a job up, from what its agents say of it. Ranks here are the job's.
//!
//! An operation that some ranks have posted and others have not is a *wait*. The *root* is a rank that a wait lacks,
//! and that is in no wait itself. Where every such rank is in one, the waits form a cycle.

use crate::protocol::{MemberStatus, OperationStatus, Status, TeamStatus};
use dpucoll_common::types::{Kind, Rank};
use serde::Serialize;
use std::collections::{BTreeMap, BTreeSet};

/// A shorter wait is part of a running job's life.
const STUCK_AFTER_SECONDS: f64 = 1.0;

#[derive(Clone, Serialize)]
pub struct Wait {
    pub team: String,
    pub collective: Option<Kind>,
    pub sequence: u64,
    pub seconds: f64,
    pub waiting: BTreeSet<Rank>,
    /// Empty if they are behind agents that have not answered, or if only MPI knows.
    pub missing: BTreeSet<Rank>,
}

#[derive(Clone, Serialize)]
pub struct Suspect {
    pub rank: Rank,
    pub host: Option<String>,
    /// With how many seconds ago.
    pub last_finished: Option<(Kind, f64)>,
}

#[derive(Serialize)]
#[serde(tag = "verdict", rename_all = "snake_case")]
pub enum Verdict {
    /// `others` are roots too, of younger waits or the same one.
    Stuck {
        root: Suspect,
        wait: Wait,
        others: Vec<Rank>,
    },
    /// Each rank, with the wait in which it lacks the next.
    Cycle {
        cycle: Vec<(Rank, Wait)>,
    },
    /// No rank that is known here is at fault.
    Elsewhere {
        wait: Wait,
    },
    Running {
        slowest: Option<(Suspect, f64)>,
    },
}

#[derive(Serialize)]
pub struct Diagnosis {
    #[serde(flatten)]
    pub verdict: Verdict,
    /// The oldest first.
    pub waits: Vec<Wait>,
}

fn in_job(team: &TeamStatus, ranks: &[Rank]) -> impl Iterator<Item = Rank> {
    let find = |rank| team.members.binary_search_by_key(rank, |member| member.rank).ok();
    ranks.iter().filter_map(find).map(|place| team.members[place].job_rank)
}

/// For a member whose agent has not heard of the operation.
fn has_yet_to_post(member: &MemberStatus, operation: &OperationStatus) -> bool {
    match operation.lane {
        Some(lane) if lane == dpucoll_common::descriptor::Lane::ORDINARY => {
            member.posted <= operation.sequence
        }
        Some(lane) => lane.is_collective() || [lane.sender, lane.receiver].contains(&member.rank),
        None => false,
    }
}

/// `parts` are one team on each of its agents.
fn waits_of(parts: &[&TeamStatus]) -> Vec<Wait> {
    let mut sightings = BTreeMap::<_, Vec<(usize, &OperationStatus)>>::new();
    for (agent, part) in parts.iter().enumerate() {
        for (place, operation) in part.operations.iter().enumerate() {
            // One in the node engine is its node's alone.
            let own = operation.lane.is_none().then_some((agent, place));
            sightings
                .entry((operation.lane, operation.sequence, own))
                .or_default()
                .push((agent, operation));
        }
    }
    let wait = |seen: Vec<(usize, &OperationStatus)>| {
        let first = seen[0].1;
        let mut wait = Wait {
            team: first.communicator.clone().unwrap_or_else(|| parts[0].name.clone()),
            collective: seen.iter().find_map(|(_, own)| own.collective),
            sequence: first.sequence,
            seconds: seen.iter().map(|(_, own)| own.known_for_seconds).fold(0.0, f64::max),
            waiting: seen
                .iter()
                .flat_map(|(agent, own)| in_job(parts[*agent], &own.posted_by))
                .collect(),
            missing: seen
                .iter()
                .flat_map(|(agent, own)| in_job(parts[*agent], &own.waiting_for_ranks))
                .collect(),
        };
        let is_unaware =
            |agent: &usize| seen.binary_search_by_key(agent, |(agent, _)| *agent).is_err();
        let unaware = (0..parts.len()).filter(is_unaware).flat_map(|agent| &parts[agent].members);
        wait.missing.extend(
            unaware.filter(|member| has_yet_to_post(member, first)).map(|member| member.job_rank),
        );
        let is_moving =
            seen.iter().all(|(_, own)| own.lane.is_some() && own.waiting_for_agent.is_none());
        (!(is_moving && wait.missing.is_empty())).then_some(wait)
    };
    sightings.into_values().filter_map(wait).collect()
}

fn find_cycle(waits: &[Wait]) -> Option<Vec<(Rank, Wait)>> {
    let mut path: Vec<(Rank, Wait)> = Vec::new();
    let mut rank = *waits.iter().find_map(|wait| wait.missing.first())?;
    loop {
        if let Some(start) = path.iter().position(|(earlier, _)| *earlier == rank) {
            return Some(path.split_off(start));
        }
        let wait =
            waits.iter().find(|wait| wait.waiting.contains(&rank) && !wait.missing.is_empty())?;
        path.push((rank, wait.clone()));
        rank = *wait.missing.first()?;
    }
}

/// `teams` are one job's, from any number of its agents. `slowest` has each agent's slowest rank.
pub fn diagnose<'a>(
    teams: impl Iterator<Item = &'a TeamStatus>,
    slowest: impl Iterator<Item = (Rank, f64)>,
) -> Diagnosis {
    let (mut by_id, mut members) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::new());
    for team in teams {
        by_id.entry(&team.id).or_default().push(team);
        members.extend(
            team.members.iter().filter(|own| own.host.is_some()).map(|own| (own.job_rank, own)),
        );
    }
    let suspect = |rank: Rank| {
        let member = members.get(&rank);
        Suspect {
            rank,
            host: member.and_then(|own| own.host.clone()),
            last_finished: member.and_then(|own| own.last_finished),
        }
    };
    let mut waits: Vec<_> = by_id.values().flat_map(|parts| waits_of(parts)).collect();
    waits.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
    let waiting: BTreeSet<_> = waits.iter().flat_map(|wait| &wait.waiting).collect();
    let stuck = &waits[..waits.partition_point(|wait| wait.seconds >= STUCK_AFTER_SECONDS)];
    let Some(oldest) = stuck.first() else {
        let mut totals = BTreeMap::<_, f64>::new();
        slowest.for_each(|(rank, seconds)| *totals.entry(rank).or_default() += seconds);
        let slowest = totals.into_iter().max_by(|a, b| a.1.total_cmp(&b.1));
        return Diagnosis {
            verdict: Verdict::Running {
                slowest: slowest.map(|(rank, time)| (suspect(rank), time)),
            },
            waits,
        };
    };

    let is_root = |rank: &&Rank| !waiting.contains(rank);
    let mut roots: Vec<_> = stuck
        .iter()
        .flat_map(|wait| wait.missing.iter().filter(is_root).map(move |rank| (*rank, wait)))
        .collect();
    let cycle = if roots.is_empty() { find_cycle(&waits) } else { None };
    // Ranks that wait for each other through MPI cannot say for whom, which leaves those that do not wait.
    let is_through_mpi = by_id
        .values()
        .flatten()
        .flat_map(|team| &team.operations)
        .any(|own| own.communicator.is_some());
    if roots.is_empty() && is_through_mpi {
        roots.extend(members.keys().filter(is_root).map(|rank| (*rank, oldest)));
    }
    let verdict = match (cycle, roots.first()) {
        (Some(cycle), _) => Verdict::Cycle { cycle },
        (_, Some(&(root, wait))) => {
            let others: BTreeSet<_> =
                roots.iter().map(|(rank, _)| *rank).filter(|rank| *rank != root).collect();
            Verdict::Stuck {
                root: suspect(root),
                wait: wait.clone(),
                others: others.into_iter().collect(),
            }
        }
        _ => Verdict::Elsewhere { wait: oldest.clone() },
    };
    Diagnosis { verdict, waits }
}

/// Of one job, as its agents have each described it.
pub fn diagnose_job(agents: &[Status]) -> Diagnosis {
    let slowest = agents.iter().flat_map(|agent| &agent.jobs).filter_map(|job| job.slowest_rank);
    diagnose(agents.iter().flat_map(|agent| &agent.teams), slowest)
}
