//! One operation on this agent, from the first that is heard of it until it completes.
//!
//! A small operation is *early*, and sends beside its signatures, while its session's allowance lasts. If
//! any node's has run out, the agreement tells them all, and the operation moves by credit as a large one
//! does. So every chunk that is under way has room at its receiver, or counts against its sender.
//!
//! It is `Gathering` until the last local rank has posted, and then `Running` until the data path's last word. It cannot
//! finish before its agreement has passed, so no rank gets a result unless all have posted calls that agree.

use super::agreement::{Agreement, Outgoing};
use super::programs::Programs;
use crate::protocol::accounts::Payer;
use crate::protocol::context::Context;
use crate::protocol::failing::roll_call::{Overdue, RollCall};
use crate::protocol::group::Group;
use crate::protocol::interface::{Effect, Pace, Post, Precedence, Start};
use crate::protocol::membership::peers::Peers;
use crate::protocol::status::{Arrival, OperationStatus, Record};
use crate::wire::{FrameKind, Message, NodeId, Signature};
use dpucoll_common::call::Call;
use dpucoll_common::descriptor::OperationId;
use dpucoll_common::types::{Kind, Rank};
use dpucoll_common::{Error, Result, ensure};
use smallvec::SmallVec;
use std::sync::Arc;
use std::time::Instant;

struct Running {
    calls: SmallVec<[Call; 2]>,
    agreement: Agreement,
    algorithm: &'static str,
    is_small: bool,
    /// Set if it is early.
    charge: Option<(Payer, u64)>,
    /// When every rank was known to have posted.
    agreed: Option<Instant>,
}

enum State {
    /// Some local rank has yet to post. It holds what other nodes have sent meanwhile.
    Gathering(Vec<Message>),
    Running(Box<Running>),
}

pub struct Operation {
    id: OperationId,
    group: Arc<Group>,
    /// In the order of the group's local ranks.
    posts: Vec<Option<(Rank, Post)>>,
    missing: usize,
    state: State,
    first_heard: Instant,
    roll_call: Option<Box<RollCall>>,
}

/// What an operation needs of its team.
pub struct Surroundings<'a> {
    pub peers: &'a mut Peers,
    pub programs: &'a mut Programs,
    pub cx: &'a mut Context,
}

impl Operation {
    /// One that no local rank has posted yet.
    pub fn new(id: OperationId, group: Arc<Group>, now: Instant) -> Self {
        let missing = group.ranks_on(group.node).len();
        let posts = (0..missing).map(|_| None).collect();
        Self {
            id,
            group,
            posts,
            missing,
            state: State::Gathering(Vec::new()),
            first_heard: now,
            roll_call: None,
        }
    }

    /// Those of the local ranks, so far.
    pub fn posts(&self) -> impl Iterator<Item = &(Rank, Post)> + Clone {
        self.posts.iter().flatten()
    }

    fn running(&self) -> Option<&Running> {
        match &self.state {
            State::Running(running) => Some(running),
            State::Gathering(_) => None,
        }
    }

    /// Whether the data path has its buffers.
    pub fn has_started(&self) -> bool {
        self.running().is_some()
    }

    /// Where a post belongs, if it agrees with those that are here.
    pub fn place_of(&self, rank: Rank, post: &Post) -> Result<usize> {
        let call = &post.call;
        let place = self.group.topology.local_index(match call.kind {
            Kind::Send => Rank(0),
            Kind::Receive => Rank(1),
            _ => rank,
        });
        let is_free = matches!(self.posts.get(place), Some(None));
        ensure!(is_free, Protocol, "{rank} posted one operation twice");
        if let Some((other, earlier)) = self.posts().next() {
            Signature::new(*other, &earlier.call).compare(&Signature::new(rank, call))?;
            let is_own = !post.is_for_node && !earlier.is_for_node;
            ensure!(is_own, Protocol, "{rank} and {other} both posted for one of them");
        }
        Ok(place)
    }

    /// Takes a post, at the place that `place_of` gave. The last one starts it.
    pub fn add(
        &mut self,
        place: usize,
        post: (Rank, Post),
        team: &mut Surroundings<'_>,
    ) -> Result<()> {
        let culprit = team.cx.accounts.of(post.1.request.session).culprit(team.cx.now);
        self.missing = if post.1.is_for_node { 0 } else { self.missing - 1 };
        self.posts[place] = Some(post);
        if self.missing == 0 { self.start(culprit, None, team) } else { Ok(()) }
    }

    /// Every local rank has posted, the last because of the job's rank `latest`; or, at a helper, the first node has been `heard`.
    fn start(
        &mut self,
        latest: Rank,
        heard: Option<Signature>,
        team: &mut Surroundings<'_>,
    ) -> Result<()> {
        let (Surroundings { peers, programs, cx }, group) = (&mut *team, &self.group);
        let posts = self.posts().map(|(_, post)| post).filter(|post| !post.is_bystander);
        let is_whole =
            posts.clone().count() == 1 || self.posts().all(|(_, post)| !post.is_bystander);
        ensure!(is_whole, Protocol, "the node's ranks disagree on who posts their sum");
        let mut calls: SmallVec<[Call; 2]> = posts.clone().map(|post| post.call.clone()).collect();
        calls.extend(heard.map(|heard| heard.call_at_helper(group.topology.size())).transpose()?);
        let own = self.posts().next().map(|(rank, post)| Signature::new(*rank, &post.call));
        let Some(own) = own.or(heard) else { return Ok(()) };
        let mut outgoing = Outgoing::new();
        let mut agreement = Agreement::new(own, latest, group, &calls, &mut outgoing)?;

        let mapped: SmallVec<[_; 8]> = posts.clone().map(|post| post.mapped).collect();
        let (program, is_new) = programs.get(group, &calls, &mapped);
        if is_new {
            program.peers().for_each(|node| peers.contact(group.team_node(node), cx));
        }
        let (choice, payer) =
            (program.choice, posts.clone().next().map(|post| post.request.session));
        let is_early =
            choice.eager && cx.accounts.charge_early(payer, choice.bytes, cx.config.early_bytes);
        agreement.begin(choice.eager && !is_early, choice.uses_helpers, group, &mut outgoing);
        self.send(outgoing, peers, cx);

        let mut running = Running {
            calls,
            agreement,
            algorithm: choice.name,
            is_small: choice.eager,
            charge: is_early.then_some((payer, choice.bytes)),
            agreed: None,
        };
        let is_free = is_early && running.agreement.has_passed();
        running.agreed = is_free.then_some(cx.now);
        cx.emit(Effect::Start(Start {
            key: (group.team, self.id),
            group: group.clone(),
            program,
            requests: posts.map(|post| post.request).collect(),
            is_early,
            credential: (choice.striping.stripes > 0).then(|| peers.credential.clone()),
            pace: if is_free { Pace::Free } else { Pace::Unagreed },
        }));
        if let State::Gathering(early) =
            std::mem::replace(&mut self.state, State::Running(Box::new(running)))
        {
            early.into_iter().try_for_each(|frame| self.hear(frame, team))?;
        }
        if let State::Running(running) = &mut self.state {
            running.agreement.is_waiting = true;
        }
        Ok(())
    }

    fn send(&self, outgoing: Outgoing, peers: &mut Peers, cx: &mut Context) {
        for (node, kind, body) in outgoing {
            peers.send(self.group.team_node(node), self.group.header(kind, self.id), body, cx);
        }
    }

    /// Takes another node's frame, or keeps it until the local ranks have posted.
    pub fn hear(&mut self, frame: Message, team: &mut Surroundings<'_>) -> Result<()> {
        let Some(from) = self.group.node_at(&frame.peer) else { return Ok(()) };
        let Running { agreement, calls, .. } = match &mut self.state {
            State::Running(running) => &mut **running,
            State::Gathering(early) => {
                let starts_it = self.group.is_helper() && frame.kind == FrameKind::Signature;
                let heard = starts_it.then(|| Signature::parse(&frame.body)).transpose()?;
                let heard = heard.map(|(signature, _)| signature);
                early.push(frame);
                return heard.map_or(Ok(()), |heard| self.start(Rank(0), Some(heard), team));
            }
        };
        let mut outgoing = Outgoing::new();
        match frame.kind {
            FrameKind::Signature => {
                agreement.hear_round(&self.group, from, &frame.body, &mut outgoing)?
            }
            FrameKind::Counts => {
                agreement.hear_counts(&self.group, calls, from, &frame.body, &mut outgoing)?
            }
            _ => team.cx.emit(Effect::Chunk(frame)),
        }
        self.send(outgoing, team.peers, team.cx);
        Ok(())
    }

    /// If the agreement has only now passed, lets it go on. Returns whether it must queue for that.
    pub fn note_agreement(&mut self, cx: &mut Context) -> bool {
        let State::Running(running) = &mut self.state else { return false };
        if running.agreed.is_some() || !running.agreement.has_passed() {
            return false;
        }
        running.agreed = Some(cx.now);
        let is_free = running.is_small && !running.agreement.needs_credit();
        let pace = if is_free { Pace::Free } else { Pace::Credited(Precedence::Waiting) };
        cx.emit(Effect::Pace((self.group.team, self.id), pace));
        running.charge.is_none()
    }

    /// The local ranks that have not posted it.
    pub fn absentees(&self) -> impl Iterator<Item = Rank> {
        let ranks = self.group.ranks_on(self.group.node).zip(&self.posts);
        ranks.filter(|(_, post)| self.missing > 0 && post.is_none()).map(|(rank, _)| rank)
    }

    /// The team's nodes whose signatures have yet to come, the one that holds this node up first.
    pub fn awaited_nodes(&self) -> impl Iterator<Item = NodeId> {
        let awaited = self.running().into_iter().flat_map(|own| own.agreement.awaited());
        awaited.map(|node| self.group.team_node(node))
    }

    /// `progress` is when the team last finished a collective. Returns whether a roll call is under way.
    pub fn check_time(
        &mut self,
        progress: Option<Instant>,
        peers: &mut Peers,
        cx: &mut Context,
    ) -> Result<bool> {
        let is_moving = self.running().is_some_and(|running| running.agreed.is_some());
        let progress = if is_moving { Some(cx.now) } else { progress };
        if self.roll_call.is_none()
            && let Some(overdue) =
                { self.posts().find_map(|(rank, post)| Overdue::of(*rank, post, progress, cx.now)) }
        {
            let (nodes, absent) = (self.awaited_nodes().collect(), self.absentees().collect());
            let call = RollCall::start(overdue, self.id, &self.group, nodes, absent, peers, cx);
            self.roll_call = Some(Box::new(call));
        }
        self.roll_call.as_mut().map_or(Ok(false), |call| call.check(peers, cx).map(|()| true))
    }

    /// Takes a node's answer to its roll call.
    pub fn hear_absentees(&mut self, from: NodeId, ranks: Vec<Rank>) {
        if let Some(call) = &mut self.roll_call {
            call.hear(from, ranks);
        }
    }

    /// Gives its session back what it was charged for being early.
    pub fn refund(&self, cx: &mut Context) {
        if let Some((payer, bytes)) = self.running().and_then(|running| running.charge) {
            cx.accounts.refund_early(payer, bytes);
        }
    }

    /// Of chunks that came before it was posted here.
    pub fn buffered_bytes(&self) -> usize {
        let State::Gathering(early) = &self.state else { return 0 };
        early
            .iter()
            .filter(|frame| frame.kind == FrameKind::Eager)
            .map(|frame| frame.body.len())
            .sum()
    }

    /// Also notes its ranks' waits in their accounts. `None` if only other nodes have posted it.
    pub fn record(
        &self,
        team: &Arc<str>,
        error: Option<&Error>,
        cx: &mut Context,
    ) -> Option<Record> {
        let (running, posts) = (self.running(), self.posts().map(|(_, post)| post));
        let call =
            posts.clone().next().map(|post| &post.call).or_else(|| running?.calls.first())?;
        let at_helper = call.count.saturating_mul(call.dtype.size() as u64);
        let (culprit, matched) =
            (running.map(|own| own.agreement.latest), running.and_then(|own| own.agreed));
        let arrival = |(rank, post): &(Rank, Post)| {
            let (session, at) = (post.request.session, post.arrived);
            let account = cx.accounts.of(session);
            if let Some((culprit, matched)) = culprit.zip(matched) {
                account.note_wait(culprit, matched - at, cx.now);
            }
            Arrival { rank: *rank, job_rank: account.job_rank, session, at }
        };
        Some(Record {
            team: team.clone(),
            team_key: self.group.team,
            id: self.id,
            collective: call.kind,
            algorithm: running.map_or("none", |running| running.algorithm),
            bytes: posts.map(|post| post.bytes).max().unwrap_or(at_helper),
            arrivals: self.posts().map(arrival).collect(),
            culprit,
            matched,
            finished: cx.now,
            error: error.cloned(),
        })
    }

    /// For `dpucoll status`.
    pub fn status(&self, peers: &Peers, now: Instant) -> OperationStatus {
        let first = self.posts().map(|(_, post)| post).min_by_key(|post| post.arrived);
        OperationStatus {
            sequence: self.id.sequence,
            collective: first.map(|post| post.call.kind),
            lane: Some(self.id.lane),
            communicator: None,
            bytes: first.map(|post| post.bytes),
            seconds: first.map(|post| (now - post.arrived).as_secs_f64()),
            known_for_seconds: (now - first.map_or(now, |post| post.arrived).min(self.first_heard))
                .as_secs_f64(),
            posted_by: self.posts().map(|(rank, _)| *rank).collect(),
            waiting_for_ranks: self.absentees().collect(),
            waiting_for_agent: self
                .awaited_nodes()
                .next()
                .map(|node| peers.group.peer(node).to_string()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Rank;
    use crate::protocol::examples::Cluster;

    #[test]
    fn what_other_nodes_send_is_kept_until_the_last_local_rank_posts() {
        let mut cluster = Cluster::with_team(&[0, 0, 1]);
        let far = cluster.allreduce(2, 0, 8);
        cluster.allreduce(0, 0, 8);
        assert_eq!(cluster.agent(0).status()[0].operations[0].waiting_for_ranks, [Rank(1)]);
        cluster.allreduce(1, 0, 8);
        cluster.finish_transfers();
        assert_eq!(cluster.outcome(far), "done");
    }

    #[test]
    fn a_rank_that_posts_one_operation_twice_fails_the_team() {
        let mut cluster = Cluster::with_team(&[0, 0]);
        let both = [0, 0].map(|rank| cluster.allreduce(rank, 0, 8));
        assert_eq!(
            both.map(|request| cluster.outcome(request)),
            ["rank 0 posted one operation twice"; 2]
        );
    }
}
