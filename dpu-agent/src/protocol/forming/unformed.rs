//! A team that waits for its roster, and all that waits with it.

use crate::protocol::context::Context;
use crate::protocol::failing::causes::{node_lost, rank_left};
use crate::protocol::failing::roll_call::Overdue;
use crate::protocol::interface::{Expectation, Post, Question, Reply, RequestId, SessionId};
use crate::wire::{Credential, Enrolment, Message, Notice, Offer, Peer, TeamKey};
use dpucoll_common::types::Rank;
use dpucoll_common::{Error, Result};
use std::time::Instant;

/// What comes too soon for a team that is forming.
pub enum Deferred {
    Post(Rank, Post),
    Ask(Rank, RequestId, Question),
    /// From nodes that got the roster sooner.
    Frame(Message),
    Notice(Peer, Notice),
}

pub struct Forming {
    pub meeting: Peer,
    pub parent: Option<TeamKey>,
    pub deferred: Vec<Deferred>,
    /// Ranks that have gone. They count against their sessions until the meeting has answered.
    pub departed: Vec<(Rank, SessionId)>,
    first: Enrolment,
    /// Enrolments that wait to know whether the helper can be reached.
    unsent: Vec<Enrolment>,
}

impl Forming {
    /// `first` is the enrolment of the first rank here.
    pub fn new(meeting: Peer, parent: Option<TeamKey>, first: Enrolment) -> Self {
        let (deferred, departed, unsent) = Default::default();
        Self { meeting, parent, deferred, departed, first, unsent }
    }

    /// Keeps a rank's enrolment until `send_enrolments`.
    pub fn add(&mut self, enrolment: Enrolment) {
        self.unsent.push(enrolment);
    }

    /// Sends those that wait to the meeting, with the helper on offer and the team's fault, if it has one.
    pub fn send_enrolments(
        &mut self,
        team: TeamKey,
        fault: Option<&Error>,
        offer: Option<Offer>,
        cx: &mut Context,
    ) {
        for mut enrolment in std::mem::take(&mut self.unsent) {
            (enrolment.offer, enrolment.refusal) = (offer.clone(), fault.cloned());
            cx.notify(&self.meeting, team, &Notice::Enrol(enrolment));
        }
    }

    /// An enrolment may have been lost with the link to the meeting, and the others would wait for it.
    pub fn report_loss(
        &self,
        team: TeamKey,
        credential: &Credential,
        ranks: Vec<Rank>,
        cause: &Error,
        cx: &mut Context,
    ) {
        let refusal = Some(node_lost(&cx.config.address, ranks, cause));
        cx.connect(&self.meeting, team, credential, Expectation::Running);
        cx.notify(&self.meeting, team, &Notice::Enrol(Enrolment { refusal, ..self.first.clone() }));
    }

    /// Answers the questions of a rank that has gone.
    pub fn dismiss(&mut self, gone: Rank, cx: &mut Context) {
        self.deferred.retain(|deferred| match deferred {
            Deferred::Ask(rank, request, _) if *rank == gone => {
                cx.reply(*request, Reply::Failed(rank_left(gone)));
                false
            }
            _ => true,
        });
    }

    /// Fails if an operation that was posted meanwhile is out of time.
    pub fn check_times(&self, now: Instant) -> Result<()> {
        let overdue = self.deferred.iter().find_map(|deferred| match deferred {
            Deferred::Post(rank, post) => Overdue::of(*rank, post, None, now),
            _ => None,
        });
        overdue.map_or(Ok(()), |overdue| Err(overdue.because("some rank has not joined the team")))
    }
}
