//! Predicts an operation's time on a cluster, by adding up what the real schedules would do.
//!
//! The time is that of the busiest resource, or of the longest chain of messages if that is longer,
//! plus the rounds that come before the data. Only a few nodes are added up: the root's, its
//! neighbour and the last, which between them have every role that an algorithm gives out. An aggregator
//! is taken to keep up with all its links, as a switch does.

use super::builder::{Flow, Step};
use super::lower::{Action, Routine};
use super::select::{Choice, Tuning};
use super::topology::{NodeId, Topology};
use dpucoll_common::call::Call;
use dpucoll_reduce::Form;
use std::collections::HashMap;

/// Rates are in bytes per second, and times in seconds.
#[derive(Clone, Copy)]
pub struct Hardware {
    pub link_rate: f64,
    pub link_latency: f64,
    /// `None` for an engine that works in the host's own memory.
    pub pcie: Option<(f64, f64)>,
    pub memory_rate: f64,
}

pub struct Prediction {
    pub algorithm: &'static str,
    pub seconds: f64,
    /// `link`, `pcie`, `memory` or `latency`.
    pub limit: &'static str,
    /// The most agents that one agent exchanges data with.
    pub connections: usize,
}

/// What one node does, in bytes.
#[derive(Default)]
struct Load {
    sent: f64,
    received: f64,
    fetched: f64,
    stored: f64,
    memory: f64,
    peers: std::collections::HashSet<NodeId>,
    flows: usize,
    largest_chunk: f64,
    /// The first flow and the last in which it receives anything.
    receiving: Option<(u64, u64)>,
}

impl Load {
    fn add(&mut self, routine: &Routine, choice: &Choice) {
        let bytes = |form| (routine.count * choice.reducer.width(form) as u64) as f64;
        let element = bytes(Form::Element);
        self.flows += 1;
        self.largest_chunk =
            self.largest_chunk.max((routine.count.min(choice.chunk) * choice.widest as u64) as f64);
        for instruction in &routine.instructions {
            self.memory += match &instruction.action {
                Action::Fetch { .. } => tally(&mut self.fetched, element),
                Action::Store { .. } => tally(&mut self.stored, element),
                Action::Copy { to, .. } => element * (1 + to.len()) as f64,
                Action::Reduce { stage, inputs, outputs } => {
                    bytes(stage.from) * inputs.len() as f64 + bytes(stage.to) * outputs.len() as f64
                }
                Action::Send { to, form, .. } => {
                    self.peers.insert(*to);
                    tally(&mut self.sent, bytes(*form))
                }
                Action::Receive { from, form, .. } => {
                    self.peers.insert(*from);
                    let (first, last) = self.receiving.unwrap_or((routine.id, routine.id));
                    self.receiving = Some((first.min(routine.id), last.max(routine.id)));
                    tally(&mut self.received, bytes(*form))
                }
            };
        }
    }
}

fn tally(total: &mut f64, bytes: f64) -> f64 {
    *total += bytes;
    bytes
}

struct Model<'a> {
    topology: &'a Topology,
    choice: Choice,
    /// The same call for each rank of the widest node.
    calls: Vec<Call>,
}

impl Model<'_> {
    fn describe(&self, node: NodeId, only: Option<u64>, consume: &mut dyn FnMut(Flow<'_>)) {
        let calls = &self.calls[..self.topology.ranks_on(node).len().max(1)];
        self.choice.describe((self.topology, node), calls, only, &mut |flow| consume(flow));
    }

    /// The longest chain of messages that ends on `node` in one flow.
    fn hops(&self, node: NodeId, flow: u64) -> u32 {
        let mut steps: HashMap<NodeId, Vec<Step>> = HashMap::new();
        let load = |node| {
            let mut own = Vec::new();
            self.describe(node, Some(flow), &mut |flow| own = flow.steps);
            own
        };
        let last_steps = steps.entry(node).or_insert_with(|| load(node)).len();
        let mut deepest: HashMap<(NodeId, usize), u32> = HashMap::new();
        let mut frontier: Vec<_> = (0..last_steps).map(|step| (node, step, 0)).collect();
        while let Some((node, step, hops)) = frontier.pop() {
            if deepest.get(&(node, step)).is_some_and(|known| *known >= hops) {
                continue;
            }
            deepest.insert((node, step), hops);
            match steps[&node][step].clone() {
                Step::Read(_) => {}
                Step::Join(pieces) => frontier.extend(pieces.iter().map(|piece| (node, piece.value.0, hops))),
                Step::Reduce(operands, _) => {
                    frontier.extend(operands.iter().map(|value| (node, value.0, hops)))
                }
                Step::Send(value, ..) | Step::Write(value, _) => {
                    frontier.push((node, value.0, hops))
                }
                Step::Receive(from, _) => {
                    let theirs = steps.entry(from).or_insert_with(|| load(from));
                    let send = theirs
                        .iter()
                        .position(|step| matches!(step, Step::Send(_, to, _) if *to == node));
                    frontier.extend(send.map(|send| (from, send, hops + 1)));
                }
            }
        }
        deepest.into_values().max().unwrap_or(0)
    }
}

/// Predicts `call`, made alike by every rank, on each kind of hardware.
pub fn predict<const N: usize>(
    topology: &Topology,
    tuning: &Tuning,
    call: &Call,
    hardware: [Hardware; N],
) -> [Prediction; N] {
    let choice = tuning.choose(topology, call);
    let model = Model { topology, choice, calls: vec![call.clone(); topology.widest()] };
    let root = topology.node_of(call.root);
    let mut nodes = vec![root, topology.after(root, 1), topology.before(root, 1)];
    nodes.sort_unstable();
    nodes.dedup();
    // By node, then by hardware.
    let loads: Vec<[Load; N]> = nodes
        .iter()
        .map(|node| {
            let mut loads = hardware.map(|_| Load::default());
            model.describe(*node, None, &mut |flow| {
                for (load, hardware) in loads.iter_mut().zip(&hardware) {
                    load.add(&Routine::new(&flow, &|_, _| hardware.pcie.is_none()), &choice);
                }
            });
            loads
        })
        .collect();
    let ends = nodes
        .iter()
        .zip(&loads)
        .filter_map(|(node, loads)| Some((*node, loads.first()?.receiving?)));
    let hops = ends
        .map(|(node, (first, last))| model.hops(node, first).max(model.hops(node, last)))
        .max()
        .unwrap_or(0);
    std::array::from_fn(|index| {
        time(&model, hardware[index], loads.iter().map(|loads| &loads[index]), hops)
    })
}

fn time<'a>(
    model: &Model<'_>,
    hardware: Hardware,
    loads: impl Iterator<Item = &'a Load> + Clone,
    hops: u32,
) -> Prediction {
    let most = |of: fn(&Load) -> f64| loads.clone().map(of).fold(0.0, f64::max);
    let (pcie_rate, pcie_latency) = hardware.pcie.unwrap_or((f64::INFINITY, 0.0));
    let chunk_time = most(|load| load.largest_chunk) / hardware.link_rate;
    // With one flow the links fill one after another. With many, each has work from the start.
    let filling = if most(|load| load.flows as f64) == 1.0 {
        f64::from(hops.saturating_sub(1)) * chunk_time
    } else {
        0.0
    };
    let path = f64::from(hops) * hardware.link_latency;
    let terms = [
        ("link", most(|load| load.sent.max(load.received)) / hardware.link_rate + filling),
        ("pcie", most(|load| load.fetched.max(load.stored)) / pcie_rate),
        ("memory", most(|load| load.memory) / hardware.memory_rate),
        ("link", f64::from(hops) * chunk_time),
    ];
    let (limit, busiest) = terms
        .into_iter()
        .fold(("latency", 0.0), |worst, term| if term.1 > worst.1 { term } else { worst });

    let rounds =
        if model.choice.uses_helpers { 2.0 } else { model.topology.doublings().count() as f64 };
    let agreement = rounds * hardware.link_latency;
    let waiting = match model.choice.eager {
        true => agreement.max(path),
        // A library on the host has no agreement, and both need a round of credit.
        false => {
            hardware.pcie.map_or(0.0, |_| agreement)
                + rounds.min(1.0) * hardware.link_latency
                + path
        }
    };
    // The descriptor, a read there and back, the result and the completion.
    let waiting = waiting + 5.0 * pcie_latency;
    Prediction {
        algorithm: model.choice.name,
        seconds: busiest + waiting,
        limit: if waiting > busiest { "latency" } else { limit },
        connections: loads.map(|load| load.peers.len()).max().unwrap_or(0),
    }
}
