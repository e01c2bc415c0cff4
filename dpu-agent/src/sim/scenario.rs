//! What a seed decides before its run starts: the cluster, its limits, and what goes wrong.

use super::agenda::{MICROSECOND, MILLISECOND, NEVER, SECOND, Time};
use dpucoll_common::rounds::Latency;
use fastrand::Rng;

pub const FABRIC_TIMEOUT: Time = SECOND;
pub const JOIN_TIMEOUT: Time = 5 * SECOND;

#[derive(Clone, Debug)]
pub enum Fault {
    KillRank(usize),
    /// Its links close.
    KillAgent(usize),
    /// Its links fall silent.
    KillMachine(usize),
    StopRank(usize, Time),
    StopAgent(usize, Time),
    /// From some nodes to some others, for a time.
    Cut {
        near: Vec<usize>,
        far: Vec<usize>,
        is_one_way: bool,
        time: Time,
    },
}

#[derive(Clone, Copy, Debug)]
pub enum When {
    AfterEvents(u64),
    At(Time),
}

#[derive(Debug)]
pub struct Scenario {
    pub seed: u64,
    pub nodes: usize,
    /// By agent, the helper that it names. Helpers come after the nodes.
    pub helper_of: Vec<Option<usize>>,
    pub has_cards: bool,
    /// Nodes are dealt round this many.
    pub racks: usize,
    pub shards: u8,
    /// As in `DPUCOLL_ALGORITHM`.
    pub algorithms: &'static str,
    /// By rank.
    pub node_of: Vec<usize>,
    pub steps: u64,
    /// Every step is one small allreduce, with a pause after it.
    pub is_plain: bool,
    pub usual_delay: Time,
    pub link_bytes: usize,
    pub pool_bytes: usize,
    pub early_bytes: u64,
    pub timeout_ms: u32,
    /// A rank, and the step at which its call disagrees with the others'.
    pub mismatch: Option<(usize, u64)>,
    /// After an error, some ranks leave, at once or when they tire of waiting to shrink.
    pub has_quitters: bool,
    pub faults: Vec<(When, Fault)>,
}

fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

const AT_SCALE: &str = "allreduce=multi-level,reduce=multi-level,broadcast=multi-level,alltoall=batched,\
    allgather=multi-level,allgatherv=multi-level,reduce-scatter=multi-level,reduce-scatterv=multi-level";

fn cards(nodes: usize) -> Vec<Option<usize>> {
    (nodes..2 * nodes).map(Some).chain(vec![None; nodes]).collect()
}

/// Now and then the aggregators name each other in a circle, or have no common top.
fn random_tree(rng: &mut Rng, nodes: usize) -> Vec<Option<usize>> {
    let end = nodes + rng.usize(2..5);
    let parent = |own: usize| match rng.u8(..16) {
        0 if own >= nodes => Some(rng.usize(nodes..end)).filter(|parent| *parent != own),
        _ => (own + 1 < end).then(|| rng.usize(nodes.max(own + 1)..end)),
    };
    (0..end).map(parent).collect()
}

impl Fault {
    fn random(rng: &mut Rng, ranks: usize, agents: usize) -> Self {
        let (rank, agent) = (rng.usize(..ranks), rng.usize(..agents));
        let time =
            pick(rng, &[20 * MILLISECOND, 400 * MILLISECOND, 1100 * MILLISECOND, 2 * SECOND]);
        match rng.u8(..12) {
            0..3 => Self::KillRank(rank),
            3..6 => Self::KillAgent(agent),
            6 => Self::KillMachine(agent),
            7 => Self::StopRank(rank, time),
            8 => Self::StopAgent(agent, time),
            kind => {
                let (mut near, mut far): (Vec<_>, Vec<_>) = (0..agents).partition(|_| rng.bool());
                if kind == 9 {
                    (near, far) = (vec![agent], vec![rng.usize(..agents)]);
                }
                Self::Cut {
                    near,
                    far,
                    is_one_way: rng.u8(..4) == 0,
                    time: pick(rng, &[time, NEVER]),
                }
            }
        }
    }

    pub fn is_death(&self) -> bool {
        matches!(self, Self::KillRank(_) | Self::KillAgent(_) | Self::KillMachine(_))
    }

    /// Whether it can make an agent that is alive look dead.
    pub fn deceives(&self) -> bool {
        matches!(self, Self::StopAgent(_, time) | Self::Cut { time, .. } if *time > FABRIC_TIMEOUT / 4)
    }
}

impl Scenario {
    /// What its agents measure. The widest rounds, and the narrowest, each get a third of the seeds.
    pub fn latency(&self) -> Latency {
        Latency([6, 0, 64][(self.seed % 3) as usize])
    }

    /// In bytes a second, for all its ranks together. It would make an operation with a timeout late.
    pub fn fabric_rate(&self) -> Option<f64> {
        (self.seed % 7 == 3 && self.timeout_ms == 0).then_some(20e6)
    }

    pub fn random(seed: u64) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let is_of_large_cluster = matches!(seed % 5, 0 | 2);
        let nodes = match is_of_large_cluster && rng.u8(..64) == 0 {
            true => rng.usize(17..24),
            false => pick(rng, &[1, 2, 2, 3, 3, 3, 4, 4, 5, 7]),
        };
        let mut node_of: Vec<_> = (0..nodes).collect();
        (0..rng.usize(..3)).for_each(|_| node_of.push(rng.usize(..nodes)));
        rng.shuffle(&mut node_of);
        let (ranks, steps, has_aggregator) = (node_of.len(), rng.u64(1..4), rng.u8(..6) == 0);
        let (mut has_cards, mut racks, mut algorithms) = (false, 1, "");
        let mut helper_of = vec![has_aggregator.then_some(nodes); nodes];
        if has_aggregator {
            helper_of.push(None);
        }
        match is_of_large_cluster.then(|| rng.u8(..4)) {
            Some(0) => helper_of = random_tree(rng, nodes),
            Some(1) => (helper_of, has_cards) = (cards(nodes), true),
            Some(2) => algorithms = AT_SCALE,
            _ => {}
        }
        racks += if is_of_large_cluster { rng.usize(..3) } else { 0 };
        let shards = if is_of_large_cluster { rng.u8(..4) } else { 0 };
        // Later faults mostly come while the survivors of the first are shrinking.
        let (mut events, mut span) = (0, ranks as u64 * (20 + 25 * steps));
        let fault = |_| {
            events += rng.u64(..std::mem::replace(&mut span, 25 * ranks as u64));
            (When::AfterEvents(events), Fault::random(rng, ranks, helper_of.len()))
        };
        let faults = (0..[0, 1, 1, 1, 2, 2, 3, 4][seed as usize % 8]).map(fault).collect();
        Self {
            seed,
            nodes,
            helper_of,
            has_cards,
            racks,
            shards,
            algorithms,
            node_of,
            steps,
            is_plain: false,
            usual_delay: pick(rng, &[3, 20, 100]) * MICROSECOND,
            link_bytes: pick(rng, &[1, 10_000, 1 << 20]),
            pool_bytes: pick(rng, &[4 << 10, 64 << 10, 256 << 10]),
            early_bytes: pick(rng, &[0, 100, 4 << 10, 4 << 20]),
            timeout_ms: pick(rng, &[0, 0, 0, 300]),
            mismatch: (ranks > 1 && rng.u8(..12) == 0)
                .then(|| (rng.usize(..ranks), rng.u64(..steps))),
            has_quitters: rng.u8(..4) == 0,
            faults,
        }
    }

    /// A team with a rank on each node forms, reduces, loses a node, shrinks and reduces again.
    pub fn large(seed: u64, nodes: usize) -> Self {
        Self {
            seed,
            nodes,
            helper_of: vec![None; nodes],
            has_cards: false,
            racks: 1,
            shards: 0,
            algorithms: "",
            node_of: (0..nodes).collect(),
            steps: 2,
            is_plain: true,
            usual_delay: 10 * MICROSECOND,
            link_bytes: 1 << 20,
            pool_bytes: 4 << 10,
            early_bytes: 4 << 20,
            timeout_ms: 0,
            mismatch: None,
            has_quitters: false,
            faults: vec![(
                When::At(15 * MILLISECOND),
                Fault::KillAgent(Rng::with_seed(seed).usize(..nodes)),
            )],
        }
    }
}
