//! For the protocol's tests: a few agents' protocols, whose frames arrive at once and in order. No data moves.
//!
//! Rank `r` has session `r` on its node, and its first team has the handle 0.

use super::context::Context;
use super::{
    Config, Effect, Effects, Event, OperationKey, OwnCount, Pace, Post, Precedence, Progress,
    Protocol, Question, Reply, RequestId, SessionId,
};
use crate::wire::{Header, Message, Offer, Peer};
use dpucoll_common::auth::Key;
use dpucoll_common::call::Call;
use dpucoll_common::descriptor::{Lane, OperationId};
use dpucoll_common::error;
use dpucoll_common::team::{JoinRequest, Origin, TeamId};
use dpucoll_common::types::{DataType, Kind, Rank};
use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

pub const JOIN_TIMEOUT: Duration = Duration::from_secs(60);

pub fn address(node: usize) -> Peer {
    format!("node{node}:7460").into()
}

pub fn config(node: usize) -> Config {
    Config {
        address: address(node),
        is_helper: false,
        offer: None,
        rack: None,
        chunk_bytes: 64 << 10,
        shards: 0,
        teams_per_session: 2,
        aggregated_teams: 1,
        join_timeout: JOIN_TIMEOUT,
        early_bytes: 1 << 20,
        first_serial: 0,
    }
}

pub fn context(config: Config) -> Context {
    Protocol::new(config, Instant::now()).cx
}

/// The team's `sequence`th ordinary operation.
pub fn ordinary(sequence: u64) -> OperationId {
    OperationId { lane: Lane::ORDINARY, sequence }
}

pub struct Cluster {
    /// `None` once it has died.
    agents: Vec<Option<Protocol>>,
    node_of: BTreeMap<u32, usize>,
    now: Instant,
    requests: u32,
    replies: BTreeMap<RequestId, Reply>,
    /// Operations that the data path would be free to finish, with their nodes.
    moving: Vec<(usize, OperationKey)>,
    /// Of the operations that are posted from now on.
    pub timeout: Option<Duration>,
}

impl Cluster {
    pub fn new(configs: impl IntoIterator<Item = Config>) -> Self {
        let (now, (node_of, requests, replies, moving, timeout)) =
            (Instant::now(), Default::default());
        let agents = configs.into_iter().map(|config| Some(Protocol::new(config, now))).collect();
        Self { agents, node_of, now, requests, replies, moving, timeout }
    }

    pub fn of_nodes(count: usize) -> Self {
        Self::new((0..count).map(config))
    }

    /// With a team that has a rank on each of the listed nodes.
    pub fn with_team(layout: &[usize]) -> Self {
        let mut cluster = Self::of_nodes(layout.iter().max().map_or(0, |last| last + 1));
        layout
            .iter()
            .zip(0..)
            .for_each(|(node, rank)| cluster.join(*node, rank, layout.len() as u32));
        cluster
    }

    /// Two nodes whose team may use a third agent as its aggregator.
    pub fn with_aggregator(has_room: bool) -> Self {
        let node = |node| Config { offer: Some(Offer::Aggregator(address(2))), ..config(node) };
        Self::new([
            node(0),
            node(1),
            Config { is_helper: true, aggregated_teams: has_room.into(), ..config(2) },
        ])
    }

    pub fn agent(&self, node: usize) -> &Protocol {
        self.agents[node].as_ref().unwrap()
    }

    fn deliver(&mut self, node: usize, event: Event) {
        let mut events = VecDeque::from([(node, event)]);
        while let Some((node, event)) = events.pop_front() {
            let mut effects = Effects::new();
            self.agents[node]
                .iter_mut()
                .zip([event])
                .for_each(|(agent, event)| agent.handle(self.now, event, &mut effects));
            events.extend(effects.into_iter().filter_map(|effect| self.carry_out(node, effect)));
        }
    }

    fn carry_out(&mut self, node: usize, effect: Effect) -> Option<(usize, Event)> {
        let index = |peer: &Peer| (0..).find(|node| address(*node) == *peer).unwrap();
        match effect {
            Effect::Send(peer, header, body) => {
                let kind = Header::parse(bytemuck::cast_ref(&header)).unwrap().1;
                return Some((
                    index(&peer),
                    Event::Frame(Message {
                        peer: address(node),
                        kind,
                        header,
                        body: body.to_vec(),
                    }),
                ));
            }
            Effect::Connect { peer, team, .. } if self.agents[index(&peer)].is_none() => {
                return Some((
                    node,
                    Event::Unreachable(peer, vec![team], error!(NodeLost, "it has died")),
                ));
            }
            Effect::Connect { peer, .. } => {
                return Some((node, Event::Connected(peer, Default::default())));
            }
            Effect::Cancel(key) => return Some((node, Event::Progress(key, Progress::Drained))),
            Effect::Reply(request, reply) => assert!(self.replies.insert(request, reply).is_none()),
            Effect::Start(start) if start.pace == Pace::Free => self.moving.push((node, start.key)),
            Effect::Pace(key, Pace::Free | Pace::Credited(Precedence::First)) => {
                self.moving.push((node, key))
            }
            _ => {}
        }
        None
    }

    /// Says for the data path that every operation which may move has finished.
    pub fn finish_transfers(&mut self) {
        while let Some((node, key)) = self.moving.pop() {
            self.deliver(node, Event::Progress(key, Progress::Finished));
        }
    }

    fn as_rank(&mut self, rank: u32, event: impl FnOnce(RequestId) -> Event) -> RequestId {
        self.requests += 1;
        let request = RequestId { session: SessionId(rank as usize), slot: self.requests };
        self.deliver(self.node_of[&rank], event(request));
        request
    }

    /// The team meets at the first node.
    pub fn join(&mut self, node: usize, rank: u32, size: u32) {
        self.node_of.insert(rank, node);
        self.as_rank(rank, |request| Event::Opened {
            session: request.session,
            host: "a host".into(),
        });
        let origin = Origin::Id(TeamId { token: Key::default(), agent: address(0).to_string() });
        let (name, algorithms, is_lazy) = Default::default();
        let join = JoinRequest {
            origin,
            rank: Rank(rank),
            size,
            name,
            algorithms,
            is_lazy,
            job_rank: Rank(rank),
        };
        let join = Ok(Box::new((join, Default::default())));
        self.as_rank(rank, |request| Event::Join {
            session: request.session,
            handle: 0,
            request: join,
        });
    }

    pub fn leave(&mut self, rank: u32) {
        self.as_rank(rank, |request| Event::Leave { session: request.session, handle: 0 });
    }

    pub fn ask(&mut self, rank: u32, question: Question) -> RequestId {
        self.as_rank(rank, |request| Event::Ask { request, handle: 0, question })
    }

    pub fn shrink(&mut self, rank: u32) -> RequestId {
        self.ask(rank, Question::Shrink(0, OwnCount { made: 0, first_unfinished: None }))
    }

    pub fn post(&mut self, rank: u32, id: OperationId, call: Call) -> RequestId {
        let (timeout, arrived, bytes) = (self.timeout, self.now, call.count);
        let (mapped, is_patient, is_for_node, is_bystander) = Default::default();
        let post = |request| Post {
            request,
            id,
            call,
            mapped,
            bytes,
            timeout,
            is_patient,
            is_for_node,
            is_bystander,
            arrived,
        };
        self.as_rank(rank, |request| Event::Post { handle: 0, post: post(request) })
    }

    pub fn allreduce(&mut self, rank: u32, sequence: u64, bytes: u64) -> RequestId {
        self.post(rank, ordinary(sequence), Call::new(Kind::Allreduce, DataType::U8, bytes))
    }

    pub fn kill_rank(&mut self, rank: u32) {
        self.as_rank(rank, |request| Event::Closed {
            session: request.session,
            how: "has ended".into(),
        });
    }

    pub fn kill_agent(&mut self, dead: usize) {
        self.agents[dead] = None;
        for node in 0..self.agents.len() {
            self.deliver(node, Event::LinkLost(address(dead), error!(NodeLost, "it has died")));
        }
    }

    pub fn wait(&mut self, time: Duration) {
        self.now += time;
        (0..self.agents.len()).for_each(|node| self.deliver(node, Event::Tick));
    }

    /// "waiting", "done", or the error.
    pub fn outcome(&self, request: RequestId) -> String {
        match self.replies.get(&request) {
            None => "waiting".into(),
            Some(Reply::Failed(error)) => error.to_string(),
            Some(_) => "done".into(),
        }
    }

    pub fn answer(&self, request: RequestId) -> &[u8] {
        if let Reply::Bytes(bytes) = &self.replies[&request] {
            bytes
        } else {
            panic!("{}", self.outcome(request))
        }
    }

    /// From the answer to `shrink`.
    pub fn survivors(&self, request: RequestId) -> Vec<u32> {
        (0..8).filter(|rank| self.answer(request)[8] >> rank & 1 == 1).collect()
    }
}
