//! One team's state on this agent.

use super::group::Group;
use super::job::Seat;
use super::probes::Probe;
use super::session::{Debt, Post};
use super::shrink::Shrinking;
use super::{OperationKey, SessionId};
use crate::fabric::{Enrolment, Message, Peer};
use crate::host::Region;
use crate::schedule::{NodeId, Program, Side};
use dpucoll_common::Error;
use dpucoll_common::auth::Key;
use dpucoll_common::call::Call;
use dpucoll_common::descriptor::{Lane, OperationId};
use dpucoll_common::types::Rank;
use foldhash::HashMap;
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

/// Programs kept for each team. Solvers and trainers repeat a few calls.
const CACHED_PROGRAMS: usize = 8;

#[derive(Clone)]
pub enum Presence {
    Present(SessionId),
    /// It has freed the team, and goes once its operations have finished.
    Leaving(SessionId),
    /// With what to tell anyone who needs it.
    Gone(Error),
}

pub struct Member {
    pub presence: Presence,
    pub pending: usize,
    /// How many ordinary operations it has posted.
    pub posted: u64,
    /// The first of those that failed.
    pub first_failure: Option<u64>,
}

impl Member {
    pub fn new(presence: Presence) -> Self {
        Self { presence, pending: 0, posted: 0, first_failure: None }
    }

    pub fn session(&self) -> Option<SessionId> {
        match self.presence {
            Presence::Present(session) | Presence::Leaving(session) => Some(session),
            Presence::Gone(_) => None,
        }
    }
}

/// What waits for the roster.
pub struct Forming {
    pub meeting: Peer,
    pub first: Enrolment,
    pub parent: Option<Key>,
    /// From nodes that got the roster sooner.
    pub messages: Vec<Message>,
    pub posts: Vec<Post>,
    pub waiters: Vec<Debt>,
}

pub enum Phase {
    Forming(Box<Forming>),
    Formed(Rc<Group>),
    Refused,
}

struct CachedProgram {
    calls: Vec<Call>,
    mapped: Vec<[bool; 2]>,
    program: Arc<Program>,
}

pub struct Team {
    pub name: Arc<str>,
    pub size: u32,
    pub token: Key,
    /// The token of its eldest ancestor.
    pub credential: Arc<Key>,
    pub phase: Phase,
    pub members: BTreeMap<Rank, Member>,
    pub operations: HashMap<OperationId, OperationKey>,
    /// Large operations that every rank has posted, in the order in which all nodes favour them.
    pub admitted: BTreeMap<(u64, Lane), OperationKey>,
    /// The first error. Every later operation gets it.
    pub fault: Option<Error>,
    /// A rank has died, so ordinary operations from this one on cannot finish.
    pub doom: Option<(u64, Error)>,
    /// Ranks that are known to have died, so that no child waits for them.
    pub dead: BTreeMap<Rank, Error>,
    /// Each with the ranks that it is drawn from, or none for all.
    pub forming_children: HashMap<Key, Vec<Rank>>,
    pub shrinking: Option<Box<Shrinking>>,
    /// Nodes that will send nothing more.
    pub silent: HashMap<NodeId, Error>,
    pub probes: Vec<Probe>,
    /// When a collective last finished here.
    pub last_progress: Option<Instant>,
    pub last_algorithm: &'static str,
    programs: VecDeque<CachedProgram>,
}

impl Team {
    pub fn new(name: &str, size: u32, (token, credential): (Key, Arc<Key>), phase: Phase) -> Self {
        Self {
            name: name.into(),
            size,
            token,
            credential,
            phase,
            members: BTreeMap::new(),
            operations: HashMap::default(),
            admitted: BTreeMap::new(),
            fault: None,
            doom: None,
            dead: BTreeMap::new(),
            forming_children: HashMap::default(),
            shrinking: None,
            silent: HashMap::default(),
            probes: Vec::new(),
            last_progress: None,
            last_algorithm: "",
            programs: VecDeque::new(),
        }
    }

    pub fn group(&self) -> Option<&Rc<Group>> {
        match &self.phase {
            Phase::Formed(group) => Some(group),
            _ => None,
        }
    }

    /// Why a child of these ranks, or with none listed of all, can never form.
    pub fn hindrance(&self, members: &[Rank]) -> Option<&Error> {
        let death = self.dead.iter().find(|(rank, _)| members.is_empty() || members.contains(rank));
        self.fault.as_ref().or(death.map(|(_, cause)| cause))
    }

    pub fn note_post(&mut self, post: &Post) {
        if let Some(member) = self.members.get_mut(&post.seat.rank) {
            member.pending += 1;
            member.posted += u64::from(post.id.lane == Lane::ORDINARY);
        }
    }

    /// The program for the local ranks' calls, which agree.
    pub fn program(&mut self, group: &Group, calls: &[Call], seats: &[Seat]) -> Arc<Program> {
        let mapped = seats.iter().map(|seat| {
            [&seat.input, &seat.output].map(|region| matches!(region, Region::Mapped(_)))
        });
        let is_same = |cached: &&CachedProgram| {
            cached.calls == calls && mapped.clone().eq(cached.mapped.iter().copied())
        };
        if let Some(cached) = self.programs.iter().find(is_same) {
            return cached.program.clone();
        }
        let mapped: Vec<_> = mapped.collect();
        let choice = group.tuning.choose(&group.topology, &calls[0]);
        let is_mapped = |seat: usize, side| mapped[seat][usize::from(side == Side::Output)];
        let program =
            Arc::new(Program::new(choice, (&group.topology, group.node), calls, is_mapped));
        self.programs.truncate(CACHED_PROGRAMS - 1);
        self.programs.push_front(CachedProgram {
            calls: calls.into(),
            mapped,
            program: program.clone(),
        });
        program
    }
}
