//! Times one operation on a cluster that is only described: the real protocol and data path, with its credits,
//! windows and shards, on links, memories and threads that have speeds. No data moves, and nothing fails.

mod agent;
mod links;
mod machine;

use super::agenda::{Agenda, Due, MICROSECOND, SECOND, Time};
use super::agent::{address, index_of};
use crate::datapath::SCRATCH_BYTES;
use crate::driver::{Node, Parts};
use crate::fabric::{Dial, Fabric, Linked};
use crate::protocol::{Config, Protocol};
use crate::schedule::{Hardware, Placement, Topology, Tuning};
use crate::sessions::{INLINE_BYTES_PER_SLOT, Limits, Sessions};
use crate::transfer::Staging;
use crate::wire::{Offer, Peer, ShardId, VERSIONS};
use agent::Agent;
use dpucoll_common::auth::Key;
use dpucoll_common::call::Call;
use dpucoll_common::descriptor::{Area, Descriptor, Lane, OperationId, Receipt, Space, Verb};
use dpucoll_common::memory::{Mapping, Window};
use dpucoll_common::team::{JoinRequest, Origin, TeamId};
use dpucoll_common::types::Rank;
use dpucoll_common::{Result, ensure, error};
use links::{End, Host, Thread, TimedHostLink, TimedLink, TimedMover};
use machine::{Machine, Site, time};
use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// Of addresses, beside the ranks' buffers.
const MEMORY_BYTES: usize = 1 << 30;

pub struct Timing {
    pub seconds: f64,
    /// The most agents that one has connections to, for any purpose but the team's meeting.
    pub connections: usize,
}

struct World {
    agenda: Rc<Agenda>,
    start: Instant,
    hardware: Hardware,
    /// The nodes', and then any cards that help them.
    agents: Vec<Agent>,
    addresses: Vec<Peer>,
    /// Each with its node.
    hosts: Vec<(usize, Rc<RefCell<Host>>)>,
}

/// `algorithms` is as in `DPUCOLL_ALGORITHM`. Every rank makes the same `call`.
pub fn simulate(
    topology: &Topology,
    tuning: &Tuning,
    call: &Call,
    algorithms: &str,
    hardware: Hardware,
    placement: Placement,
) -> Result<Timing> {
    let extent = call.check(Rank(0), topology.size())?;
    let buffer_bytes = extent.input.max(extent.output) as usize;
    let memory = Mapping::anonymous(MEMORY_BYTES + buffer_bytes)?.into();
    let mut world = World::new(topology, tuning, hardware, placement, memory);
    let (agenda, size) = (world.agenda.clone(), topology.size());
    let side_area = |bytes: &[u8]| {
        let (address, window) = agenda.allocate(bytes.len());
        window.write(bytes);
        Area::new(Space::Shared, 1, address, bytes.len() as u64)
    };
    world.post_everywhere(|rank| {
        let origin = Origin::Id(TeamId { token: Key::default(), agent: address(0).to_string() });
        let request = JoinRequest {
            origin,
            rank,
            size,
            name: "timed".into(),
            algorithms: algorithms.into(),
            is_lazy: false,
            job_rank: rank,
        };
        let side = side_area(&serde_json::to_vec(&request).unwrap_or_default());
        Descriptor { side, ..Descriptor::new(Verb::Join, 1) }
    })?;
    let buffer = Area::new(Space::Shared, 0, agenda.allocate(buffer_bytes).0, buffer_bytes as u64);
    let lists =
        [&call.input_blocks, &call.output_blocks].map(|list| list.as_deref().unwrap_or_default());
    let (side, no_side) = (side_area(bytemuck::cast_slice(&lists.concat())), Area::default());
    // The first makes the connections.
    let mut taken = 0;
    for sequence in 0..2 {
        taken = world.post_everywhere(|rank| Descriptor {
            id: OperationId { lane: Lane::ORDINARY, sequence },
            side: if call.lists(rank) == (false, false) { no_side } else { side },
            input: buffer,
            output: buffer,
            ..Descriptor::operate(1, call)
        })?;
    }
    let connections = world.agents[1..].iter().map(Agent::peer_count);
    Ok(Timing {
        seconds: taken as f64 / SECOND as f64,
        connections: connections.max().unwrap_or(0),
    })
}

impl World {
    fn new(
        topology: &Topology,
        tuning: &Tuning,
        hardware: Hardware,
        placement: Placement,
        memory: Window,
    ) -> Self {
        let (agenda, start) = (Rc::new(Agenda::new(0, MICROSECOND, memory)), Instant::now());
        let (nodes, has_cards) =
            (topology.node_count() as usize, placement == Placement::HostAndCard);
        let machines: Vec<_> = (0..nodes).map(|_| Machine::new(&hardware)).collect();
        let [small, pool, scratch, inline] =
            [2 << 20, 32 << 20, SCRATCH_BYTES, INLINE_BYTES_PER_SLOT]
                .map(|bytes| agenda.allocate(bytes).1);
        let agent = |index: usize| {
            let (is_helper, threads) = (index >= nodes, usize::from(tuning.shards) + 1);
            let config = Config {
                address: address(index),
                is_helper,
                offer: (has_cards && !is_helper).then(|| Offer::Card(address(nodes + index))),
                rack: None,
                chunk_bytes: tuning.chunk_bytes,
                shards: tuning.shards,
                teams_per_session: 1,
                aggregated_teams: 1,
                join_timeout: Duration::MAX,
                early_bytes: u64::MAX / 2,
                first_serial: 0,
            };
            let parts = Parts {
                protocol: Protocol::new(config, start),
                sessions: Sessions::new(Limits { teams: 1, operations: 1 }, Arc::default(), start),
                fabric: Fabric::new(ShardId::MAIN, Duration::MAX),
                staging: Staging::within(small.clone(), pool.clone()),
                scratch: scratch.clone(),
                job_depth: 4 * usize::from(hardware.threads),
            };
            let thread = |index| {
                let (agenda, request_time) = (agenda.clone(), time(hardware.request_time));
                Rc::new(Thread { agenda, index, request_time, busy_until: 0.into() })
            };
            let is_on_card = is_helper || placement == Placement::Card;
            Agent {
                node: Node::new(parts, start),
                shards: Vec::new(),
                site: Site { machine: machines[index % nodes].clone(), is_on_card },
                threads: (index * threads..).take(threads).map(thread).collect(),
                thread_rate: hardware.processor(placement, is_helper).thread_rate,
                workers: vec![0; hardware.threads.into()],
                jobs: Vec::new(),
                arenas: [small.clone(), pool.part(0, pool.len() / 2)],
            }
        };
        let mut agents: Vec<_> = (0..nodes * (1 + usize::from(has_cards))).map(agent).collect();
        let host = |rank: Rank| {
            let (node, host) = (topology.node_of(rank).index(), Rc::<RefCell<Host>>::default());
            let Agent { node: own, site, threads, .. } = &mut agents[node];
            let in_host = Site { is_on_card: false, ..site.clone() };
            let routes = [in_host.route_to(site), site.route_to(&in_host)];
            let pcie = site.is_on_card.then(|| (routes, time(hardware.pcie_latency)));
            let mover = |index: usize| {
                let (thread, transfers) = (threads[index].clone(), Default::default());
                TimedMover { thread, pcie: pcie.clone(), is_shards: index > 0, transfers }
            };
            let movers = (1..threads.len()).map(mover).map(Some).collect();
            let link = TimedHostLink { host: host.clone(), own: mover(0), movers };
            own.parts.sessions.open(Box::new(link), String::new(), inline.clone());
            (node, host)
        };
        let hosts = topology.ranks().map(host).collect();
        let addresses = (0..agents.len()).map(address).collect();
        Self { agenda, start, hardware, agents, addresses, hosts }
    }

    /// Runs until all is quiet, and returns how long the last completion took.
    fn post_everywhere(&mut self, descriptor: impl Fn(Rank) -> Descriptor) -> Result<Time> {
        let threads = self.agents.iter().flat_map(|agent| &agent.threads);
        let since =
            threads.map(|thread| thread.busy_until.get()).fold(self.agenda.now(), Time::max);
        for ((node, host), rank) in self.hosts.iter().zip(0..) {
            let receipt = Receipt { slot: 0, serial: 1 };
            host.borrow_mut().ring.push_back(Descriptor { receipt, ..descriptor(Rank(rank)) });
            self.agenda.schedule(since, Due::Turn(self.agents[*node].threads[0].index));
        }
        while let Some(due) = self.agenda.next() {
            self.dispatch(due);
        }
        ensure!(
            self.agenda.violation().is_none(),
            LimitReached,
            "the team is too large to simulate"
        );
        self.hosts.iter().try_fold(0, |longest, (_, host)| {
            let completion = host.borrow_mut().completions.pop();
            Ok((completion.ok_or_else(|| error!(TimedOut, "a simulated rank hangs"))?? - since)
                .max(longest))
        })
    }

    fn dispatch(&mut self, due: Due) {
        let (Due::Turn(thread) | Due::Arrival(thread, ..)) = due else { return };
        let each = self.agents[0].threads.len();
        let (index, shard) = (thread / each, ShardId((thread % each) as u8));
        let agent = &mut self.agents[index];
        if let Due::Arrival(_, from, _) = due {
            let fabric = agent.fabric(shard);
            fabric.index_of(&self.addresses[from]).inspect(|link| fabric.note_wakeup(*link));
        }
        let busy_until = agent.threads[thread % each].busy_until.get();
        if self.agenda.now() < busy_until {
            return self.agenda.schedule(busy_until, Due::Turn(thread));
        }
        for dial in agent.turn(shard, self.start + Duration::from_nanos(self.agenda.now())) {
            self.connect(index, &dial);
        }
    }

    fn connect(&mut self, own: usize, Dial { peer, shard, .. }: &Dial) {
        let Some(other) = index_of(peer) else { return };
        if self.agents[own].fabric(*shard).index_of(peer).is_some() {
            return;
        }
        let ends = [own, other].map(|agent| {
            let thread = self.agents[agent].threads[usize::from(shard.0)].clone();
            Rc::new(End { thread, agent, arrivals: RefCell::default() })
        });
        for [own, other] in [[0, 1], [1, 0]].map(|sides| sides.map(|side| ends[side].clone())) {
            let [near, far] = [&own, &other].map(|end| &self.agents[end.agent].site);
            let Hardware { link_latency, pcie_latency, .. } = self.hardware;
            let latency = time(if Rc::ptr_eq(&near.machine, &far.machine) {
                pcie_latency
            } else {
                link_latency
            });
            let (peer, route) = (self.addresses[other.agent].clone(), near.route_to(far));
            let terms = Linked {
                peer,
                timeout: Duration::MAX,
                version: VERSIONS.newest,
                latency: self.hardware.latency(),
                claim: Box::new(()),
            };
            self.agenda.schedule(self.agenda.now(), Due::Turn(own.thread.index));
            let (agent, link) = (
                &mut self.agents[own.agent],
                Box::new(TimedLink { own, other, route, latency, posted: None }),
            );
            match *shard {
                ShardId::MAIN => agent.node.adopt(link, terms),
                shard => agent.fabric(shard).adopt(link, terms, self.start),
            }
        }
    }
}
