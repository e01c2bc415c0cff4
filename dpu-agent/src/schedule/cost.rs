//! Predicts an operation's time on a cluster, by adding up what the real schedules would do. The timed simulator
//! checks it.
//!
//! The chunks keep the busiest resource going for some time, unless the window lets too few be under way to fill
//! their path. To that come the first chunk's path, and the rounds before the data. Only a few nodes are added up:
//! the root's, its neighbour and the last, which between them have every role that an algorithm gives out. An
//! aggregator is taken to keep up with all its links, as a switch does.

use super::builder::{Flow, Step};
use super::hardware::{Hardware, Placement};
use super::helpers::Helpers;
use super::program::{Action, Routine};
use super::select::{Choice, Tuning};
use super::striping::MOST_CHUNKS;
use super::topology::{NodeId, Topology};
use dpucoll_common::call::Call;
use dpucoll_common::rounds::Rounds;
use dpucoll_reduce::Form;
use std::collections::HashSet;

pub struct Prediction {
    pub algorithm: &'static str,
    pub seconds: f64,
    /// `link`, `pcie`, `memory`, `threads`, `requests`, `window` or `latency`.
    pub limit: &'static str,
    /// The most agents that one agent exchanges data with.
    pub connections: usize,
}

/// What one agent does, in bytes unless it is counted.
#[derive(Default)]
struct Load {
    /// Each way: sent and received, and towards the card and from it.
    link: [f64; 2],
    pcie: [f64; 2],
    memory: f64,
    computed: f64,
    fabric_requests: f64,
    host_requests: f64,
    chunks: f64,
    /// What all its chunks count against the window.
    weight: f64,
    peers: HashSet<NodeId>,
    /// The first flow and the last in which it receives anything.
    receiving: Option<[u64; 2]>,
}

struct Model<'a> {
    topology: &'a Topology,
    choice: Choice,
    /// Those of the agreement.
    rounds: Rounds,
    /// The same call for each rank of the widest node.
    calls: Vec<Call>,
    hardware: Hardware,
    placement: Placement,
}

impl Model<'_> {
    fn describe(&self, node: NodeId, only: Option<u64>, consume: &mut dyn FnMut(Flow<'_>)) {
        let calls = &self.calls[..self.topology.ranks_on(node).len().max(1)];
        self.choice.describe(self.topology, node, calls, only, &mut |flow| consume(flow));
    }

    fn is_switch(&self, member: NodeId) -> bool {
        self.topology.is_helper(member)
            && matches!(self.topology.helpers(), Helpers::Aggregators(_))
    }

    fn load(&self, member: NodeId) -> Load {
        let mut load = Load::default();
        self.describe(member, None, &mut |flow| {
            self.add(
                &Routine::new(&flow, &|_, _| self.placement != Placement::Card),
                member,
                &mut load,
            )
        });
        load
    }

    fn add(&self, routine: &Routine, member: NodeId, load: &mut Load) {
        let (topology, choice) = (self.topology, &self.choice);
        let chunks = routine.count.div_ceil(choice.chunk) as f64;
        let slot_bytes = if routine.is_batch { 64 } else { routine.count * choice.widest as u64 };
        load.chunks += chunks;
        load.weight += (routine.slots.max(1) as u64 * slot_bytes) as f64;
        for instruction in &routine.instructions {
            let bytes = instruction.memory_bytes(&choice.reducer, routine.count) as f64;
            load.memory += bytes;
            let way = usize::from(matches!(
                instruction.action,
                Action::Receive { .. } | Action::Store { .. }
            ));
            match (&instruction.action, instruction.peer()) {
                (Action::Fetch { .. } | Action::Store { .. }, _) => {
                    (load.pcie[way], load.host_requests) =
                        (load.pcie[way] + bytes, load.host_requests + chunks)
                }
                (_, None) => load.computed += bytes,
                (_, Some(peer)) => {
                    let is_own = !self.is_switch(peer)
                        && (topology.parent(peer) == Some(member)
                            || topology.parent(member) == Some(peer));
                    let is_on_host =
                        self.placement != Placement::Card && !topology.is_helper(member);
                    load.link[way] += if is_own { 0.0 } else { bytes };
                    load.pcie[way] += if is_on_host { bytes } else { 0.0 };
                    // The chunk, and the credit for it.
                    load.fabric_requests += chunks * if choice.eager { 1.0 } else { 2.0 };
                    load.peers.insert(peer);
                    if way == 1 {
                        let [first, last] = load.receiving.unwrap_or([routine.id; 2]);
                        load.receiving = Some([first.min(routine.id), last.max(routine.id)]);
                    }
                }
            }
        }
    }

    /// One chunk's time from the start of its flow to its end on `node`, by the way of its last operands.
    fn path(&self, mut node: NodeId, flow: u64) -> f64 {
        let (hardware, reducer) = (&self.hardware, self.choice.reducer);
        let steps_on = |node| {
            let mut found = Default::default();
            self.describe(node, Some(flow), &mut |flow| {
                let most = if flow.is_batch { u64::MAX } else { self.choice.chunk };
                found =
                    (flow.steps, flow.counts.iter().map(|count| most.min(*count) as f64).collect())
            });
            found
        };
        let (mut steps, mut counts): (Vec<Step>, Vec<f64>) = steps_on(node);
        let (mut at, mut seconds) = (steps.len().checked_sub(1), 0.0);
        let width = |form| reducer.width(form) as f64;
        while let Some(index) = at {
            let processor = hardware.processor(self.placement, self.topology.is_helper(node));
            let job = |bytes: f64| match self.placement {
                Placement::Library => bytes / processor.memory_rate,
                _ if self.is_switch(node) => 0.0,
                _ => bytes / processor.thread_rate,
            };
            let crossing = |bytes: f64| match self.placement {
                Placement::Card => 2.0 * hardware.pcie_latency + bytes / hardware.pcie_rate,
                _ => 0.0,
            };
            let is_received = |value: &usize| matches!(steps[*value], Step::Receive(..));
            let latest =
                |values: Vec<usize>| values.into_iter().max_by_key(|at| (is_received(at), *at));
            let elements = counts[index];
            let (time, next) = match &steps[index] {
                Step::Read(_) => (crossing(elements * width(Form::Element)), None),
                Step::Write(value, _) => (crossing(elements * width(Form::Element)), Some(value.0)),
                Step::Send(value, ..) => (0.0, Some(value.0)),
                Step::Join(pieces) => {
                    let copied =
                        if pieces.len() > 1 { 2.0 * elements * width(Form::Element) } else { 0.0 };
                    (job(copied), latest(pieces.iter().map(|piece| piece.value.0).collect()))
                }
                Step::Reduce(operands, stage) => {
                    let bytes =
                        elements * (operands.len() as f64 * width(stage.from) + width(stage.to));
                    (job(bytes), latest(operands.iter().map(|value| value.0).collect()))
                }
                &Step::Receive(from, form) => {
                    let latency = hardware.link_latency * if self.choice.eager { 1.0 } else { 3.0 };
                    let (receiver, time) =
                        (node, latency + elements * width(form) / hardware.link_rate);
                    ((steps, counts), node) = (steps_on(from), from);
                    let is_it =
                        |step: &Step| matches!(step, Step::Send(_, to, _) if *to == receiver);
                    (time + 2.0 * self.request_time(), steps.iter().position(is_it))
                }
            };
            (seconds, at) = (seconds + time, next);
        }
        seconds
    }

    fn request_time(&self) -> f64 {
        if self.placement == Placement::Library { 0.0 } else { self.hardware.request_time }
    }

    /// How long each of a machine's resources is busy. Its agents are a node's and, if that has one, its card's.
    fn terms(&self, agents: &[Load], path: f64) -> Vec<(&'static str, f64)> {
        let (hardware, stripes) = (&self.hardware, f64::from(self.choice.striping.stripes));
        let busiest_way = |of: fn(&Load) -> [f64; 2]| {
            [0, 1]
                .map(|way| agents.iter().map(|load| of(load)[way]).sum::<f64>())
                .into_iter()
                .fold(0.0, f64::max)
        };
        let mut terms = vec![
            ("link", busiest_way(|load| load.link) / hardware.link_rate),
            ("pcie", busiest_way(|load| load.pcie) / hardware.pcie_rate),
        ];
        for (load, is_helper) in agents.iter().zip([false, true]) {
            let processor = hardware.processor(self.placement, is_helper);
            terms.push(("memory", load.memory / processor.memory_rate));
            if self.placement == Placement::Library {
                continue;
            }
            let computing = load.computed / processor.thread_rate;
            let [on_fabric, to_host] = [load.fabric_requests, load.host_requests]
                .map(|count| count * hardware.request_time);
            let windows = (load.weight / self.choice.striping.window_bytes as f64)
                .max(load.chunks / MOST_CHUNKS as f64)
                / stripes.max(1.0);
            if self.choice.striping.stripes == 0 {
                let workers = f64::from(hardware.threads).min(load.chunks.max(1.0));
                terms.extend([("threads", computing / workers), ("requests", on_fabric + to_host)]);
            } else {
                // A shard follows each write to the host with a read, which confirms it.
                let posting = on_fabric + 1.5 * to_host;
                let limit = if posting > computing { "requests" } else { "threads" };
                terms.push((limit, (computing + posting) / stripes));
            }
            terms.push(("window", path * (windows - 1.0)));
        }
        terms
    }

    /// The descriptor, the agreement, a round of credit and the completion.
    fn preamble(&self) -> f64 {
        let (hardware, topology) = (&self.hardware, self.topology);
        let (trip, rounds) = (hardware.link_latency + 2.0 * self.request_time(), self.rounds);
        let among_nodes = rounds.time(hardware.link_latency, self.request_time());
        let agreement = match topology.helpers() {
            Helpers::Aggregators(tree) => 2.0 * (tree.path(NodeId(0)).len() - 1) as f64 * trip,
            Helpers::Cards if self.choice.uses_helpers => among_nodes + 3.0 * trip,
            _ => among_nodes,
        };
        let credit = if self.choice.eager { 0.0 } else { trip.min(agreement) };
        (if self.placement == Placement::Library { credit } else { agreement + credit })
            + if self.placement == Placement::Card { 2.0 * hardware.pcie_latency } else { 0.0 }
    }
}

/// Predicts `call`, made alike by every rank.
pub fn predict(
    topology: &Topology,
    tuning: &Tuning,
    call: &Call,
    hardware: Hardware,
    placement: Placement,
) -> Prediction {
    let (choice, calls) = (tuning.choose(topology, call), vec![call.clone(); topology.widest()]);
    let model =
        Model { topology, choice, rounds: tuning.rounds(topology), calls, hardware, placement };
    let root = topology.node_of(call.root);
    let mut nodes = vec![root, topology.after(root, 1), topology.before(root, 1)];
    nodes.sort_unstable();
    nodes.dedup();
    let agents = |node: &NodeId| {
        [*node].into_iter().chain(topology.children(*node)).map(|own| model.load(own))
    };
    let machines: Vec<Vec<_>> = nodes.iter().map(|node| agents(node).collect()).collect();
    let paths = nodes.iter().zip(&machines).flat_map(|(node, loads)| {
        loads[0].receiving.unwrap_or_default().map(|flow| model.path(*node, flow))
    });
    let path = paths.fold(0.0, f64::max);
    let terms = machines.iter().flat_map(|agents| model.terms(agents, path));
    let (limit, busiest) =
        terms.fold(("latency", 0.0), |worst, own| if own.1 > worst.1 { own } else { worst });

    // Small data travels beside the agreement, and one chunk's work is on its path already.
    let chunks = machines.iter().map(|agents| agents[0].chunks).fold(1.0, f64::max);
    let (busiest, preamble) = (busiest * (chunks - 1.0) / chunks, model.preamble());
    let waiting = if choice.eager { preamble.max(path) } else { preamble + path };
    Prediction {
        algorithm: choice.name,
        seconds: busiest + waiting,
        limit: if waiting > busiest { "latency" } else { limit },
        connections: machines.iter().flatten().map(|load| load.peers.len()).max().unwrap_or(0),
    }
}
