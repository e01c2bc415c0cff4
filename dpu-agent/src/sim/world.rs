//! One run: the agents, their ranks, the dials between them and the faults, event by event.

use super::agenda::{Agenda, Due, MILLISECOND, NEVER, SECOND, Time};
use super::agent::{Agent, address, index_of};
use super::history::{History, check_growth};
use super::host::{Host, SLOTS, SimulatedHostLink};
use super::network::{Cut, Network, SimulatedLink};
use super::rank::Program;
use super::scenario::{FABRIC_TIMEOUT, Fault, Scenario, When};
use crate::datapath::SCRATCH_BYTES;
use crate::fabric::{Dial, Linked};
use crate::protocol::SessionId;
use crate::sessions::INLINE_BYTES_PER_SLOT;
use crate::transfer::Throttle;
use crate::wire::{Peer, VERSIONS};
use dpucoll_common::memory::Window;
use dpucoll_common::variables::complain;
use dpucoll_common::{error, lock};
use slab::Slab;
use std::cell::RefCell;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Waker};
use std::time::{Duration, Instant};

const TICK: Time = 100 * MILLISECOND;
/// A run that lasts longer hangs.
const PATIENCE: Time = 60 * SECOND;

enum Life {
    Running(Pin<Box<dyn Future<Output = ()>>>),
    /// Its process has gone, and its agent has yet to see that.
    Ending,
    Ended,
}

struct Rank {
    host: Rc<Host>,
    session: SessionId,
    life: Life,
    stopped_until: Time,
    was_killed: bool,
}

pub struct World {
    scenario: Rc<Scenario>,
    agenda: Rc<Agenda>,
    network: Rc<Network>,
    start: Instant,
    /// `None` once it has died.
    agents: Vec<Option<Box<Agent>>>,
    addresses: Vec<Peer>,
    ranks: Vec<Rank>,
    running: usize,
    /// Each with its agent, and when it began.
    dials: Slab<(usize, Dial, Time)>,
    /// Each with its agent and its peer.
    adoptions: Slab<(usize, usize, SimulatedLink)>,
    history: Rc<RefCell<History>>,
    /// How many of the scenario's faults have come.
    faults: usize,
    events: u64,
    notices_before_faults: (u64, u64),
    traces: bool,
}

/// What a run that held did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    pub events: u64,
    pub operations: u64,
    pub errors: u64,
    pub shrinks: u64,
    /// Until the first fault, and from then on: how many notices were sent, and their bytes.
    pub notices: [(u64, u64); 2],
}

impl World {
    pub fn new(scenario: Scenario, memory: Window, traces: bool) -> Self {
        let (scenario, start) = (Rc::new(scenario), Instant::now());
        let agenda = Rc::new(Agenda::new(scenario.seed, scenario.usual_delay, memory));
        let (history, scratch) =
            (Rc::<RefCell<History>>::default(), agenda.allocate(SCRATCH_BYTES).1);
        let agent = |index| {
            agenda.schedule(TICK + agenda.soon(), Due::Tick(index));
            Box::new(Agent::new(index, &scenario, &agenda, scratch.clone(), start))
        };
        let mut agents: Vec<_> = (0..scenario.helper_of.len()).map(agent).collect();
        let throttle = scenario.fabric_rate().map(|rate| Arc::new(Throttle::new(rate, start)));
        let everyone: Rc<[u32]> = (0..scenario.node_of.len() as u32).collect();
        let rank = |(rank, node): (usize, &usize)| {
            let host = Host::new(agenda.clone(), rank, *node, !agenda.one_in(3));
            let inline = agenda.allocate(SLOTS as usize * INLINE_BYTES_PER_SLOT).1;
            let link = Box::new(SimulatedHostLink(host.clone()));
            let session =
                agents[*node].node.parts.sessions.open(link, format!("process {rank}"), inline);
            agents[*node]
                .node
                .parts
                .sessions
                .throttle(session)
                .into_iter()
                .for_each(|own| own.clone_from(&throttle));
            let (meeting, scenario) = (address(scenario.node_of[0]).to_string(), scenario.clone());
            let program = Program {
                host: host.clone(),
                scenario,
                history: history.clone(),
                meeting,
                last_handle: 0,
            };
            agenda.schedule(agenda.soon(), Due::Rank(rank));
            let life = Life::Running(Box::pin(program.run(everyone.clone())));
            Rank { host, session, life, stopped_until: 0, was_killed: false }
        };
        let ranks: Vec<_> = scenario.node_of.iter().enumerate().map(rank).collect();
        if let Some((When::At(time), _)) = scenario.faults.first() {
            agenda.schedule(*time, Due::Fault(0));
        }
        let (network, running) = (Network::new(agenda.clone(), scenario.link_bytes), ranks.len());
        let (agents, (dials, adoptions, faults, events)) =
            (agents.into_iter().map(Some).collect(), Default::default());
        Self {
            addresses: (0..scenario.helper_of.len()).map(address).collect(),
            scenario,
            agenda,
            network,
            start,
            agents,
            ranks,
            running,
            dials,
            adoptions,
            history,
            faults,
            events,
            notices_before_faults: (0, 0),
            traces,
        }
    }

    pub fn run(mut self) -> Result<Tally, String> {
        let mut next_look = 0;
        while let Some(due) = self.agenda.next() {
            self.events += u64::from(!matches!(due, Due::Arrival(..)));
            self.dispatch(due);
            while matches!(self.scenario.faults.get(self.faults), Some((When::AfterEvents(count), _)) if *count <= self.events)
            {
                self.strike();
            }
            self.agenda.violation().map_or(Ok(()), Err)?;
            if self.running == 0 && self.agenda.now() >= next_look || self.agenda.now() > PATIENCE {
                let leftovers: Vec<_> = self
                    .agents
                    .iter()
                    .flatten()
                    .filter_map(|agent| agent.leftovers())
                    .take(8)
                    .collect();
                if self.running == 0 && leftovers.is_empty() {
                    break;
                } else if self.agenda.now() > PATIENCE {
                    return Err(format!("{} ranks hang:\n{}", self.running, leftovers.join("\n")));
                }
                next_look = self.agenda.now() + 10 * MILLISECOND;
            }
        }
        self.ranks.iter().for_each(|rank| rank.host.check_returned_buffers());
        self.agenda.violation().map_or(Ok(()), Err)?;
        let (history, faults) = (self.history.borrow(), self.scenario.faults[..self.faults].iter());
        let faults: Vec<_> = faults.map(|(_, fault)| fault).collect();
        history.check(&self.scenario, &faults, |rank| !self.ranks[rank].was_killed)?;
        let (errors, shrinks) = (history.errors.len() as u64, history.shrinks.len() as u64);
        let notices = [self.notices_before_faults, self.network.notices.get()];
        if self.scenario.is_plain {
            check_growth(notices, self.scenario.nodes as u64)?;
        }
        Ok(Tally { events: self.events, operations: history.operations, errors, shrinks, notices })
    }

    /// Gives an agent a turn, after `action`. For one that is stopped, the event is put off.
    fn with_agent(&mut self, index: usize, due: Due, action: impl FnOnce(&mut Self, &mut Agent)) {
        let Some(mut agent) = self.agents[index].take() else { return };
        if self.agenda.now() < agent.stopped_until {
            self.agenda.schedule(agent.stopped_until, due);
        } else {
            agent.set_time(self.start + Duration::from_nanos(self.agenda.now()));
            action(self, &mut agent);
            agent.turn(&self.agenda);
            agent.check_memory(&self.scenario, &self.agenda);
            for dial in agent.take_dials() {
                let key = self.dials.insert((index, dial, self.agenda.now()));
                self.agenda.schedule(self.agenda.soon(), Due::Dial(key));
            }
            if self.traces {
                complain(format_args!(
                    "{} {due:?} agent {index}: {:?}",
                    self.agenda.now(),
                    agent.node.parts.protocol.status()
                ));
            }
        }
        self.agents[index] = Some(agent);
    }

    fn dispatch(&mut self, due: Due) {
        match due {
            Due::Turn(index) => self.with_agent(index, due, |_, _| ()),
            Due::Arrival(index, from, shard) => {
                if let Some(fabric) =
                    self.agents[index].as_mut().and_then(|agent| agent.fabric(shard))
                {
                    fabric
                        .index_of(&self.addresses[from])
                        .inspect(|link| fabric.note_wakeup(*link));
                }
                self.agenda.schedule(self.agenda.now(), Due::Turn(index));
            }
            Due::Tick(index) => self.with_agent(index, due, |world, agent| {
                agent.tick(&world.agenda);
                world.agenda.schedule(world.agenda.now() + TICK, due);
            }),
            Due::Rank(index) => self.run_rank(index),
            Due::Dial(key) => {
                self.with_agent(self.dials[key].0, due, |world, agent| world.dial(key, agent))
            }
            Due::Adoption(key) if self.agents[self.adoptions[key].0].is_none() => {
                drop(self.adoptions.remove(key))
            }
            Due::Adoption(key) => self.with_agent(self.adoptions[key].0, due, |world, agent| {
                let (_, peer, link) = world.adoptions.remove(key);
                let (timeout, version) = (Duration::from_nanos(FABRIC_TIMEOUT), VERSIONS.newest);
                let latency = world.scenario.latency();
                let terms =
                    Linked { peer: address(peer), timeout, version, latency, claim: Box::new(()) };
                agent.adopt(link.shard, Box::new(link), terms, &world.agenda);
            }),
            Due::Fault(_) => self.strike(),
        }
    }

    fn run_rank(&mut self, index: usize) {
        let Rank { life, stopped_until, session, .. } = &mut self.ranks[index];
        match life {
            Life::Running(_) if self.agenda.now() < *stopped_until => {
                self.agenda.schedule(*stopped_until, Due::Rank(index))
            }
            Life::Running(program) => {
                if program.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_ready() {
                    self.end_rank(index, false);
                }
            }
            Life::Ending => {
                let session = *session;
                self.with_agent(self.scenario.node_of[index], Due::Rank(index), |world, agent| {
                    agent.node.close_session(session, "has ended");
                    world.ranks[index].life = Life::Ended;
                });
            }
            Life::Ended => {}
        }
    }

    fn end_rank(&mut self, index: usize, is_killed: bool) {
        let rank = &mut self.ranks[index];
        if let Life::Running(_) = rank.life {
            (rank.life, rank.was_killed, self.running) =
                (Life::Ending, is_killed, self.running - 1);
            rank.host.die();
            self.agenda.schedule(self.agenda.soon(), Due::Rank(index));
        }
    }

    fn dial(&mut self, key: usize, agent: &mut Agent) {
        let (own, dial, since) = self.dials.remove(key);
        let teams: Vec<_> = lock(&dial.wishes).keys().copied().collect();
        let Some(other) = index_of(&dial.peer).filter(|_| !teams.is_empty()) else { return };
        let (now, callee) = (self.agenda.now(), self.agents[other].as_ref());
        let is_silent = self.network.is_cut(own, other)
            || self.network.is_cut(other, own)
            || callee.is_some_and(|callee| now < callee.stopped_until);
        let is_refused = !is_silent && callee.is_none();
        if let Some(ends) = (!is_silent && !is_refused)
            .then(|| self.network.link([own, other], dial.shard))
            .flatten()
        {
            for (link, (own, other)) in ends.into_iter().zip([(own, other), (other, own)]) {
                self.agenda.schedule(
                    self.agenda.soon(),
                    Due::Adoption(self.adoptions.insert((own, other, link))),
                );
            }
        } else if is_refused
            || now - since > if is_silent { FABRIC_TIMEOUT } else { 2 * FABRIC_TIMEOUT }
        {
            let (fabric, cause) =
                (agent.fabric(dial.shard), error!(NodeLost, "it does not answer"));
            if let Some(fabric) = fabric {
                fabric.end_dial(dial, teams, cause);
            }
        } else {
            let key = self.dials.insert((own, dial, since));
            self.agenda.schedule(self.agenda.soon() + (now - since) / 4, Due::Dial(key));
        }
    }

    fn cut(&self, near: &[usize], far: &[usize], until: Time) {
        self.network.cuts.borrow_mut().push(Cut(near.into(), far.into(), until));
        far.iter().for_each(|node| self.agenda.schedule(until, Due::Turn(*node)));
    }

    fn strike(&mut self) {
        let (scenario, now) = (self.scenario.clone(), self.agenda.now());
        let fault = &scenario.faults[self.faults].1;
        if self.faults == 0 {
            self.notices_before_faults = self.network.notices.take();
        }
        self.faults += 1;
        if self.traces {
            complain(format_args!("{now} {fault:?}"));
        }
        match *fault {
            Fault::KillRank(rank) => self.end_rank(rank, true),
            Fault::KillAgent(node) | Fault::KillMachine(node) => {
                if let Fault::KillMachine(_) = fault {
                    self.cut(&[node], &(0..self.agents.len()).collect::<Vec<_>>(), NEVER);
                }
                self.agents[node] = None;
                (0..self.ranks.len())
                    .filter(|rank| scenario.node_of[*rank] == node)
                    .for_each(|rank| self.end_rank(rank, true));
            }
            Fault::StopRank(rank, time) => self.ranks[rank].stopped_until = now + time,
            Fault::StopAgent(node, time) => {
                self.agents[node].iter_mut().for_each(|agent| agent.stopped_until = now + time)
            }
            Fault::Cut { ref near, ref far, is_one_way, time } => {
                self.cut(near, far, now.saturating_add(time));
                if !is_one_way {
                    self.cut(far, near, now.saturating_add(time));
                }
            }
        }
    }
}
