//! One host: its descriptors become the protocol's events, and the protocol's replies its completions.

use super::check::{self, Checked, Seat};
use super::held::{Held, Waiting};
use super::memory::{Buffers, INLINE_BYTES_PER_SLOT, Memory, Word};
use super::slots::Slots;
use crate::fabric::Directory;
use crate::host::{Direction, HostLink, Region, Transfer};
use crate::protocol::{Event, OwnCount, Question, Reply, RequestId, SessionId, TeamHandle};
use crate::transfer::{Lease, Need, Staging, Throttle, WorkId};
use crate::wire::Credential;
use dpucoll_common::descriptor::{Descriptor, Verb};
use dpucoll_common::error::Context;
use dpucoll_common::limits::MAX_SIDE_BYTES;
use dpucoll_common::memory::Window;
use dpucoll_common::team::{JoinRequest, Origin};
use dpucoll_common::{Error, ErrorKind, Result, ensure, error};
use foldhash::HashMap;
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// In the lists of counts of one session's operations in flight.
const MAX_LIST_BYTES: usize = 256 << 20;

pub struct Limits {
    pub teams: usize,
    pub operations: usize,
}

/// What all sessions share.
pub struct Intake {
    pub limits: Limits,
    pub directory: Arc<Directory>,
    pub events: VecDeque<Event>,
    pub now: Instant,
}

pub struct Session {
    id: SessionId,
    pub link: Box<dyn HostLink>,
    pub host: String,
    /// Once it is not, it takes no more requests, and its operations drain.
    pub is_open: bool,
    /// What its host says it has waited, since that was last taken.
    pub waited: Duration,
    /// Its user's share of the fabric.
    pub throttle: Option<Arc<Throttle>>,
    inline: Window,
    /// `None` for a join that could not be read.
    places: HashMap<TeamHandle, Option<Seat>>,
    slots: Slots,
    held: Held,
    /// A descriptor whose side area is being read. Later ones wait behind it.
    fetching: Option<(Descriptor, Lease)>,
}

impl Session {
    pub fn new(id: SessionId, link: Box<dyn HostLink>, host: String, inline: Window) -> Self {
        let (waited, throttle, places, slots, held) = Default::default();
        Self {
            id,
            link,
            host,
            is_open: true,
            waited,
            throttle,
            inline,
            places,
            slots,
            held,
            fetching: None,
        }
    }

    pub fn pending(&self) -> usize {
        self.slots.pending()
    }

    pub fn has_triggers(&self) -> bool {
        self.held.has_triggers()
    }

    fn memory(&self, slot: u32) -> Memory<'_> {
        let inline = self.inline.part(slot as usize * INLINE_BYTES_PER_SLOT, INLINE_BYTES_PER_SLOT);
        Memory { link: &*self.link, inline }
    }

    pub fn poll_triggers(&mut self, intake: &mut Intake) {
        if self.held.has_triggers() {
            intake.events.extend(self.held.poll(&mut *self.link, intake.now));
        }
    }

    /// Returns whether there were any.
    pub fn read_requests(&mut self, most: u32, staging: &mut Staging, intake: &mut Intake) -> bool {
        for read in 0..most {
            let is_ready = self.is_open && self.fetching.is_none();
            let Some(next) = is_ready.then(|| self.link.next_request().transpose()).flatten()
            else {
                return read > 0;
            };
            if let Err(cause) = next.and_then(|descriptor| self.accept(descriptor, staging, intake))
            {
                self.expel(&cause, intake);
            }
        }
        true
    }

    fn accept(
        &mut self,
        descriptor: Descriptor,
        staging: &mut Staging,
        intake: &mut Intake,
    ) -> Result<()> {
        self.waited += Duration::from_micros(descriptor.hints >> Descriptor::WAITED_SHIFT);
        if descriptor.verb == Verb::Leave as u8 {
            self.places.remove(&descriptor.team);
            intake.events.push_back(Event::Leave { session: self.id, handle: descriptor.team });
            return Ok(());
        }
        self.slots.take(descriptor.receipt)?;
        if descriptor.side.bytes() == 0 {
            self.dispatch(&descriptor, Ok(&[]), intake);
        } else if let Err(error) = self.fetch_side_area(&descriptor, staging, intake) {
            self.dispatch(&descriptor, Err(error), intake);
        }
        Ok(())
    }

    fn fetch_side_area(
        &mut self,
        descriptor: &Descriptor,
        staging: &mut Staging,
        intake: &mut Intake,
    ) -> Result<()> {
        let len = descriptor.side.bytes();
        ensure!(
            len <= MAX_SIDE_BYTES,
            LimitReached,
            "a side area of {len} bytes is over the limit of {MAX_SIDE_BYTES}"
        );
        let region = self.memory(0).own_region("list of arguments", &descriptor.side, len)?;
        let lease = staging
            .lease(len as usize, Need::Eager)?
            .ok_or_else(|| error!(System, "out of staging memory"))?;
        let (window, direction) = (lease.window.part(0, len as usize), Direction::FromHost);
        self.fetching = Some((*descriptor, lease));
        match region {
            Region::Deferred(area) => self.link.start(Transfer {
                direction,
                area,
                offset: 0,
                window,
                work: WorkId::SideArea(self.id),
            }),
            _ => self.note_side_area(region.copy(direction, 0, &window), staging, intake),
        }
        Ok(())
    }

    pub fn note_side_area(
        &mut self,
        outcome: Result<()>,
        staging: &mut Staging,
        intake: &mut Intake,
    ) {
        let Some((descriptor, lease)) = self.fetching.take() else { return };
        let mut side = Vec::new();
        lease.window.part(0, descriptor.side.bytes() as usize).append_to(&mut side);
        staging.release(lease);
        self.dispatch(&descriptor, outcome.map(|()| &side[..]), intake);
    }

    fn dispatch(&mut self, descriptor: &Descriptor, side: Result<&[u8]>, intake: &mut Intake) {
        let (handle, slot) = (descriptor.team, descriptor.receipt.slot);
        let request = RequestId { session: self.id, slot };
        let question = match Verb::from_repr(descriptor.verb) {
            _ if !self.is_open => {
                return self.reply(
                    slot,
                    Reply::Failed(error!(RankLost, "the session has ended")),
                    intake,
                );
            }
            Some(Verb::Join) => {
                self.join(handle, side, intake);
                return self.reply(slot, Reply::Done, intake);
            }
            Some(Verb::Operate) => {
                match side.and_then(|side| self.operate(request, descriptor, side, intake)) {
                    Ok(()) => return,
                    Err(cause) => Question::Invalid(cause),
                }
            }
            Some(Verb::Rename) => Question::Rename(check::name(side).unwrap_or_default()),
            Some(Verb::AwaitTeam) => Question::AwaitTeam,
            Some(Verb::Abort) => Question::Abort,
            Some(Verb::Shrink) => {
                let first_unfinished = descriptor.trigger_value.checked_sub(1);
                let own = OwnCount { made: descriptor.id.sequence, first_unfinished };
                Question::Shrink(descriptor.count, own)
            }
            Some(Verb::Stalled) => Question::Stalled(check::stall(descriptor, side)),
            Some(Verb::Resumed) => Question::Resumed(check::stall(descriptor, side)),
            Some(Verb::GiveUp) => {
                Question::GiveUp(check::stall(descriptor, side), check::timeout(descriptor))
            }
            Some(Verb::Probe) => Question::Probe(descriptor.id.lane.tag),
            Some(Verb::Leave) | None => {
                let error =
                    error!(Protocol, "this agent knows no request {}; upgrade it", descriptor.verb);
                return self.reply(slot, Reply::Failed(error), intake);
            }
        };
        intake.events.push_back(Event::Ask { request, handle, question });
    }

    fn join(&mut self, handle: TeamHandle, side: Result<&[u8]>, intake: &mut Intake) {
        if self.places.contains_key(&handle) || self.places.len() >= 2 * intake.limits.teams {
            return self.expel(
                &error!(Protocol, "it reused a team handle, or keeps joining past its limit"),
                intake,
            );
        }
        let request = side.and_then(|side| {
            let request: JoinRequest =
                serde_json::from_slice(side).or_fail(ErrorKind::Protocol, "bad request to join")?;
            request.check()?;
            let credential = match &request.origin {
                Origin::Id(id) | Origin::Launcher(id) => intake.directory.admit(id.token),
                Origin::Child { .. } | Origin::Survivors { .. } => Credential::default(),
            };
            Ok(Box::new((request, credential)))
        });
        let place = request
            .as_deref()
            .ok()
            .map(|(request, _)| Seat { rank: request.rank, size: request.size });
        self.places.insert(handle, place);
        intake.events.push_back(Event::Join { session: self.id, handle, request });
    }

    fn operate(
        &mut self,
        request: RequestId,
        descriptor: &Descriptor,
        side: &[u8],
        intake: &mut Intake,
    ) -> Result<()> {
        let (handle, slot, most) = (descriptor.team, request.slot, intake.limits.operations);
        let place = self.places.get(&handle).copied().flatten();
        let place =
            place.ok_or_else(|| error!(InvalidArgument, "this session is in no team {handle}"))?;
        ensure!(
            self.pending() <= most,
            LimitReached,
            "more than {most} operations are in flight (limits.operations_per_session)"
        );
        let has_room = self.slots.list_bytes() + side.len() <= MAX_LIST_BYTES;
        ensure!(
            has_room,
            LimitReached,
            "the operations in flight have over 256 MiB of counts; wait for some first"
        );
        let memory = self.memory(slot);
        let Checked { post, buffers, inline_output, trigger, signal } =
            check::operation(descriptor, side, request, place, &memory, intake.now)?;
        let trigger = trigger.map(|word| (word, memory.trigger_copy()));
        self.slots.charge_lists(slot, side.len());
        if let Some(pending) = self.slots.get(slot) {
            (pending.buffers, pending.inline_output) = (Some(buffers), inline_output);
            pending.signal = signal;
            pending.timed_since = (descriptor.hints & Descriptor::TIMED != 0).then_some(intake.now);
        }
        let is_chained = descriptor.flags & Descriptor::CHAINED != 0;
        if !is_chained && trigger.is_none() {
            intake.events.push_back(Event::Post { handle, post });
            return Ok(());
        }

        intake.events.push_back(Event::Held { request, handle, id: post.id });
        self.held.insert(Waiting::new(post, place.rank, trigger));
        let (after, rank) = (descriptor.after, place.rank);
        let predecessor = match self.slots.get(after) {
            _ if !is_chained => Ok(()),
            Some(pending) if pending.follower.is_none() && after != slot => {
                pending.follower = Some(slot);
                return Ok(());
            }
            _ => self.slots.outcome(after).unwrap_or_else(|| {
                Err(error!(Protocol, "{rank} chained an operation to no other"))
            }),
        };
        intake.events.extend(self.held.follow(slot, predecessor, intake.now));
        Ok(())
    }

    pub fn take_buffers(&mut self, slot: u32) -> Option<Buffers> {
        self.slots.get(slot)?.buffers.take()
    }

    pub fn release(&mut self, slot: u32, intake: &mut Intake) {
        intake.events.extend(self.held.cancel(slot, intake.now));
    }

    pub fn note_trigger(&mut self, slot: u32, outcome: Result<()>, intake: &mut Intake) {
        match self.slots.get(slot).and_then(|pending| pending.reply.take()) {
            Some(reply) => self.reply(slot, outcome.map_or_else(Reply::Failed, |()| reply), intake),
            None => intake.events.extend(self.held.note_read(slot, outcome, intake.now)),
        }
    }

    /// Returns whether it has been set already.
    fn set_signal(&mut self, slot: u32, signal: Word, reply: &Reply) -> bool {
        let value = signal.value.wrapping_add(matches!(reply, Reply::Failed(_)).into());
        let window = self.memory(slot).trigger_copy();
        window.write(&value.to_le_bytes());
        match signal.region {
            Region::Mapped(word) => word.signal(value),
            Region::Deferred(area) => {
                let work = WorkId::Trigger(RequestId { session: self.id, slot });
                let direction = Direction::ToHost;
                self.link.start(Transfer { direction, area, offset: 0, window, work });
                return false;
            }
            Region::Absent | Region::Process { .. } => {}
        }
        true
    }

    pub fn reply(&mut self, slot: u32, reply: Reply, intake: &mut Intake) {
        let signal = self.slots.get(slot).and_then(|pending| pending.signal.take());
        if signal.is_some_and(|signal| !self.set_signal(slot, signal, &reply))
            && let Some(pending) = self.slots.get(slot)
        {
            pending.reply = Some(reply);
            return;
        }
        let Some((completion, follower)) = self.slots.complete(slot, reply, intake.now) else {
            return;
        };
        self.link.complete(slot, &completion);
        if let Some((follower, outcome)) =
            follower.and_then(|next| Some((next, self.slots.outcome(slot)?)))
        {
            intake.events.extend(self.held.follow(follower, outcome, intake.now));
        }
    }

    fn expel(&mut self, cause: &Error, intake: &mut Intake) {
        tracing::warn!(host = %self.host, cause = ?cause.to_string(), "host expelled");
        self.close(format!("was cut off: {cause}"), intake);
    }

    /// `how` completes "rank 3 …".
    pub fn close(&mut self, how: String, intake: &mut Intake) {
        if std::mem::take(&mut self.is_open) {
            self.places = HashMap::default();
            self.link.close(&error!(RankLost, "it {how}"));
            intake.events.push_back(Event::Closed { session: self.id, how });
        }
    }
}
