//! A team that has its roster: what its ranks ask of it, and what its other nodes tell it.

use super::members::{Members, Presence};
use super::peers::Peers;
use crate::protocol::context::Context;
use crate::protocol::failing::causes::rank_left;
use crate::protocol::failing::deaths::Deaths;
use crate::protocol::failing::shrinking::Shrinking;
use crate::protocol::group::Group;
use crate::protocol::interface::{Post, Progress, Reply, RequestId};
use crate::protocol::running::operations::{Operations, Scope};
use crate::protocol::running::stalls::Stalls;
use crate::wire::{FrameKind, Message, NodeId, Notice, Peer};
use dpucoll_common::descriptor::OperationId;
use dpucoll_common::team::Formation;
use dpucoll_common::types::Rank;
use dpucoll_common::{Error, Result, error};
use std::sync::Arc;

pub struct Formed {
    pub peers: Peers,
    pub operations: Operations,
    pub shrinking: Option<Box<Shrinking>>,
    pub deaths: Deaths,
    pub stalls: Stalls,
}

/// What a team has in every phase.
pub struct Core {
    pub name: Arc<str>,
    pub members: Members,
    /// The first error. Every later operation gets it.
    pub fault: Option<Error>,
}

impl Formed {
    /// A team with no operations yet.
    pub fn new(peers: Peers) -> Self {
        Self {
            peers,
            operations: Operations::default(),
            shrinking: None,
            deaths: Deaths::default(),
            stalls: Stalls::default(),
        }
    }

    fn with_operations<T>(
        &mut self,
        Core { name, members, fault }: &mut Core,
        cx: &mut Context,
        action: impl FnOnce(&mut Operations, Option<&Error>, &mut Scope<'_>) -> T,
    ) -> T {
        action(
            &mut self.operations,
            fault.as_ref(),
            &mut Scope { name, members, peers: &mut self.peers, cx },
        )
    }

    /// Takes a local rank's operation.
    pub fn post(
        &mut self,
        rank: Rank,
        post: Post,
        core: &mut Core,
        cx: &mut Context,
    ) -> Result<()> {
        self.with_operations(core, cx, |operations, _, scope| operations.post(rank, post, scope))
    }

    /// Takes a signature or a small chunk. If the team has failed, its sender is told.
    pub fn hear_frame(&mut self, frame: Message, core: &mut Core, cx: &mut Context) -> Result<()> {
        let Some(from) = self.peers.group.node_at(&frame.peer) else { return Ok(()) };
        self.peers.contact(from, cx);
        match &core.fault {
            None => {
                self.with_operations(core, cx, |operations, _, scope| operations.hear(frame, scope))
            }
            Some(_) if frame.kind == FrameKind::Eager => Ok(()),
            Some(fault) => {
                cx.notify(&frame.peer, frame.header.team, &Notice::Failed(fault.clone()));
                Ok(())
            }
        }
    }

    /// Takes another node's notice. An error is the team's fault from then on.
    pub fn hear_notice(
        &mut self,
        peer: &Peer,
        notice: Notice,
        core: &mut Core,
        cx: &mut Context,
    ) -> Result<()> {
        let group = &self.peers.group;
        let Some(from) = group.node_at(peer).filter(|node| *node != group.node) else {
            if let Notice::Serving = notice {
                let cause = error!(Aborted, "the team has formed without this helper");
                cx.notify(peer, group.team, &Notice::Retired(cause));
            }
            return Ok(());
        };
        match notice {
            // A node that has forgotten the team may no longer know why, but said so when it left.
            Notice::Failed(fault) => Err(self.peers.silence(from).cloned().unwrap_or(fault)),
            Notice::Died { sequence, cause } => self.note_death(sequence, cause, core, cx),
            Notice::AlsoDied(ranks) => {
                let size = group.topology.size();
                self.deaths.add_list(
                    ranks.into_iter().filter(|rank| rank.0 < size && core.fault.is_none()),
                );
                Ok(())
            }
            Notice::Greet => {
                self.peers.contact(from, cx);
                let team = self.peers.group.team;
                core.fault
                    .iter()
                    .for_each(|fault| cx.notify(peer, team, &Notice::Failed(fault.clone())));
                Ok(())
            }
            Notice::Retired(cause) => {
                self.peers.retire(from, cause);
                self.check_all_can_finish(core, cx)
            }
            notice => {
                self.converse(from, notice, &core.members, cx);
                Ok(())
            }
        }
    }

    fn converse(&mut self, from: NodeId, notice: Notice, members: &Members, cx: &mut Context) {
        let peers = &mut self.peers;
        match (notice, peers.silence(from)) {
            // It was given up, and must not wait for this node or undo what was decided without it.
            (Notice::Shrink(_), Some(cause)) => {
                cx.notify(peers.group.peer(from), peers.group.team, &Notice::Retired(cause.clone()))
            }
            (Notice::Shrink(message), None) if !peers.group.topology.is_helper(from) => {
                peers.contact(from, cx);
                self.shrinking
                    .get_or_insert_default()
                    .election
                    .hear(from, message, members, peers, cx);
            }
            (Notice::RollCall(id), _) => peers.notify(
                [from],
                &Notice::Absent(id, self.operations.absentees(id, members)),
                cx,
            ),
            (Notice::Absent(id, ranks), _) => self.operations.hear_absentees(id, from, ranks),
            _ => {}
        }
    }

    /// Spreads the news at once, so that nobody learns of it only through a slow rank.
    pub fn note_death(
        &mut self,
        sequence: u64,
        cause: Error,
        core: &mut Core,
        cx: &mut Context,
    ) -> Result<()> {
        let rank = Rank(cause.rank().unwrap_or(0));
        let Group { topology, node, .. } = &*self.peers.group;
        if core.fault.is_some() || rank.0 >= topology.size() {
            return Ok(());
        }
        let is_urgent = self.operations.note_death(sequence, &cause)
            || topology.node_of(rank) == *node && !self.deaths.has(rank);
        if self.deaths.add(rank, &cause, is_urgent) {
            self.peers.notify_contacts(&Notice::Died { sequence, cause }, cx);
        }
        self.check_all_can_finish(core, cx)
    }

    /// Fails if an operation needs a rank or a node that has gone.
    pub fn check_all_can_finish(&mut self, core: &mut Core, cx: &mut Context) -> Result<()> {
        self.with_operations(core, cx, |operations, _, scope| {
            operations.check_all_can_finish(scope)
        })
    }

    /// Passes on deaths, and fails if an operation is out of time.
    pub fn tick(&mut self, core: &mut Core, cx: &mut Context) -> Result<()> {
        self.deaths.take_unsent().inspect(|notice| self.peers.notify_contacts(notice, cx));
        self.with_operations(core, cx, |operations, _, scope| operations.check_times(scope))
    }

    /// Takes the data path's word on an operation.
    pub fn note_progress(
        &mut self,
        id: OperationId,
        progress: Progress,
        core: &mut Core,
        cx: &mut Context,
    ) -> Result<()> {
        self.with_operations(core, cx, |operations, fault, scope| {
            operations.note_progress(id, progress, fault, scope)
        })
    }

    /// The team as `rank` sees it, and its last algorithm's name.
    pub fn describe(&self, rank: Rank) -> Reply {
        let Group { topology, serial, node, .. } = &*self.peers.group;
        let formation = Formation {
            serial: *serial,
            nodes: topology.node_count(),
            node: node.0,
            local_rank: topology.local_index(rank) as u32,
            local_size: topology.ranks_on(*node).len() as u32,
        };
        Reply::Bytes(
            [bytemuck::bytes_of(&formation), self.operations.last_algorithm.as_bytes()].concat(),
        )
    }

    /// Answers once some rank is sending to `rank` with that tag.
    pub fn probe(
        &mut self,
        rank: Rank,
        tag: u64,
        request: RequestId,
        core: &Core,
        cx: &mut Context,
    ) {
        match core.members.presence(rank) {
            Some(Presence::Present) => self.operations.probes.ask((rank, tag), request, cx),
            _ => cx.reply(request, Reply::Failed(rank_left(rank))),
        }
    }

    /// Tells its contacts, and ends every operation.
    pub fn fail(&mut self, fault: &Error, core: &mut Core, cx: &mut Context) {
        self.peers.notify_contacts(&Notice::Failed(fault.clone()), cx);
        self.with_operations(core, cx, |operations, _, scope| operations.fail(fault, scope));
    }

    /// Whether anything here still needs the team, once its local ranks have gone.
    pub fn is_needed(&self, core: &Core) -> bool {
        let is_serving = self.peers.group.is_helper()
            && core.fault.is_none()
            && self.peers.dismissal().is_none();
        is_serving || !self.operations.is_empty()
    }
}
