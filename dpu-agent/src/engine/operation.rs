//! One operation's state on this agent, from the first that is heard of it until it completes.

use super::OperationKey;
use super::execution::Execution;
use super::group::Group;
use super::session::{Post, Trigger};
use super::team::{Presence, Team};
use super::timeouts::RollCall;
use super::verdict::Verdict;
use crate::fabric::{Header, Landing, Message, Peer};
use crate::host::Region;
use crate::schedule::NodeId;
use dpucoll_common::Error;
use dpucoll_common::auth::Key;
use dpucoll_common::call::Call;
use dpucoll_common::descriptor::{Lane, OperationId};
use dpucoll_common::types::Rank;
use smallvec::SmallVec;
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::time::Instant;

pub struct Running {
    pub calls: SmallVec<[Call; 4]>,
    pub verdict: Verdict,
    pub execution: Execution,
    /// When every rank was known to have posted.
    pub matched: Option<Instant>,
    /// A chunk came that fits nothing. Unless the verdict explains it, a peer is broken.
    pub stray: Option<NodeId>,
}

pub enum Progress {
    /// Some local rank has yet to post. It holds what other nodes have sent meanwhile.
    Gathering(Vec<Message>),
    Running(Box<Running>),
}

pub struct Operation {
    pub team: Key,
    pub id: OperationId,
    pub group: Rc<Group>,
    /// By seat.
    pub posts: Vec<Option<Post>>,
    pub missing: usize,
    pub progress: Progress,
    pub roll_call: Option<Box<RollCall>>,
    pub is_queued: bool,
}

impl Operation {
    pub fn new(team: Key, id: OperationId, group: Rc<Group>) -> Self {
        let missing = group.ranks_on(group.node).len();
        let posts = (0..missing).map(|_| None).collect();
        Self {
            team,
            id,
            group,
            posts,
            missing,
            progress: Progress::Gathering(Vec::new()),
            roll_call: None,
            is_queued: false,
        }
    }

    pub fn stir(&mut self, key: OperationKey, runnable: &mut VecDeque<OperationKey>) {
        if !std::mem::replace(&mut self.is_queued, true) {
            runnable.push_back(key);
        }
    }

    pub fn running(&mut self) -> Option<&mut Running> {
        match &mut self.progress {
            Progress::Running(running) => Some(running),
            Progress::Gathering(_) => None,
        }
    }

    /// Its place in [`Team::admitted`]. Sequence comes first, so that no lane starves another.
    pub fn priority(&self) -> (u64, Lane) {
        (self.id.sequence, self.id.lane)
    }

    /// Claims an operation that every rank has posted. Returns false if the ranks have done so first.
    pub fn win_contest(&mut self) -> bool {
        let contest = self.posts.iter().flatten().find_map(|post| post.contest.as_ref());
        let Some(Trigger { word: Region::Mapped(word), value, .. }) = contest else { return true };
        // One try, since only the ranks' own claim can come between, and a host must not keep us looping.
        let is_won = self.group.topology.node_count() > 1
            || word.word().is_none_or(|word| {
                let now = word.load(Acquire);
                now <= *value && word.compare_exchange(now, *value, AcqRel, Acquire).is_ok()
            });
        self.posts.iter_mut().flatten().for_each(|post| post.is_declined = !is_won);
        is_won
    }

    pub fn is_declined(&self) -> bool {
        self.posts.first().is_some_and(|post| post.as_ref().is_some_and(|post| post.is_declined))
    }

    pub fn absentees(&self) -> impl Iterator<Item = Rank> {
        self.group
            .ranks_on(self.group.node)
            .zip(&self.posts)
            .filter(|(_, post)| post.is_none())
            .map(|(rank, _)| rank)
    }

    pub fn awaited_nodes(&self) -> impl Iterator<Item = NodeId> {
        let running = match &self.progress {
            Progress::Running(running) => Some(running),
            Progress::Gathering(_) => None,
        };
        running.into_iter().flat_map(|running| running.verdict.awaited(&self.group))
    }

    /// Why this operation can never finish, if it cannot.
    pub fn obstacle<'a>(&self, team: &'a Team) -> Option<&'a Error> {
        let doom = team.doom.as_ref().filter(|(sequence, _)| {
            self.id.lane == Lane::ORDINARY && self.id.sequence >= *sequence
        });
        let departure = |rank| match &team.members.get(&rank)?.presence {
            Presence::Gone(cause) => Some(cause),
            _ => None,
        };
        let silence = |node| team.silent.get(&team.group()?.node_at(self.group.peer(node))?);
        doom.map(|(_, cause)| cause).or_else(|| self.absentees().find_map(departure)).or_else(
            || if team.silent.is_empty() { None } else { self.awaited_nodes().find_map(silence) },
        )
    }

    pub fn landing(&mut self, peer: &Peer, header: &Header) -> Option<Landing> {
        let node = self.group.node_at(peer)?;
        let running = self.running()?;
        let landing = running.execution.landing(node, header);
        running.stray = running.stray.or(landing.is_none().then_some(node));
        landing
    }
}
