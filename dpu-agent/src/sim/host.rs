//! A rank's side of its session, and the host link to it. The ring, the completion slots and their allocation are the
//! host library's own. Buffers are spoilt the moment that they are handed
//! back, so that any later use of them shows.

use super::agenda::{Agenda, Due, NEVER, Time};
use crate::host::{Direction, HostLink, Mover, Region, Transfer};
use crate::transfer::{Finished, Readiness};
use crate::wire::ShardId;
use dpucoll_common::board::{Board, Geometry};
use dpucoll_common::descriptor::{Area, Completion, Descriptor, Receipt, Space, Verb};
use dpucoll_common::memory::Window;
use dpucoll_common::slots::Slots;
use dpucoll_common::{Result, error};
use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::future::poll_fn;
use std::os::fd::BorrowedFd;
use std::rc::Rc;
use std::sync::atomic::AtomicU64;
use std::task::Poll;

pub const SLOTS: u32 = 64;
/// So short that it is often full.
const GEOMETRY: Geometry = Geometry { entries: 3, slots: SLOTS };
const SPOILT: u8 = 0xdd;

/// A completion's payload, and what the output held at that moment.
pub type Outcome = Result<(Vec<u8>, Vec<u8>)>;

struct Request {
    receipt: Receipt,
    /// The input and the output.
    areas: [Area; 2],
    /// What the output held when the agent answered.
    result: Option<Vec<u8>>,
}

#[derive(Default)]
struct State {
    /// The host's position in the ring, and the agent's.
    positions: [u64; 2],
    /// Those for which the ring has had no room.
    unsent: VecDeque<Descriptor>,
    /// By slot.
    requests: BTreeMap<u32, Request>,
    /// Of the shards that have taken their movers.
    movers: u64,
    transfers: Vec<(Time, Transfer)>,
    returned: Vec<Area>,
    is_dead: bool,
}

pub struct Host {
    pub agenda: Rc<Agenda>,
    pub rank: usize,
    node: usize,
    /// Otherwise its link copies late and in any order, as a DPU's does.
    is_mapped: bool,
    board: Board<Vec<AtomicU64>>,
    slots: RefCell<Slots>,
    state: RefCell<State>,
}

impl Host {
    pub fn new(agenda: Rc<Agenda>, rank: usize, node: usize, is_mapped: bool) -> Rc<Self> {
        let words = std::iter::repeat_with(AtomicU64::default).take(GEOMETRY.bytes() / 8).collect();
        #[expect(clippy::expect_used, reason = "both are constants")]
        let board = Board::new(words, GEOMETRY).expect("it has the size of its geometry");
        Rc::new(Self {
            agenda,
            rank,
            node,
            is_mapped,
            board,
            slots: Slots::new(0..SLOTS).into(),
            state: RefCell::default(),
        })
    }

    pub fn buffer(&self, bytes: &[u8]) -> Area {
        let (address, window) = self.agenda.allocate(bytes.len());
        window.write(bytes);
        Area::new(Space::Shared, 0, address, bytes.len() as u64)
    }

    fn window(&self, area: &Area) -> Window {
        self.agenda.memory().part(area.address as usize, area.bytes() as usize)
    }

    pub fn store(&self, area: &Area, bytes: &[u8]) {
        self.window(area).write(bytes);
        self.agenda.schedule(self.agenda.soon(), Due::Turn(self.node));
    }

    /// Returns its slot.
    pub fn post(&self, mut descriptor: Descriptor) -> u32 {
        let mut state = self.state.borrow_mut();
        if descriptor.verb != Verb::Leave as u8 {
            let receipts = self.slots.borrow_mut().take(1);
            self.agenda
                .check(receipts.is_some(), || format!("rank {} has no slot left", self.rank));
            descriptor.receipt = receipts.map_or(descriptor.receipt, |receipts| receipts[0]);
            let Descriptor { receipt, input, output, .. } = descriptor;
            state
                .requests
                .insert(receipt.slot, Request { receipt, areas: [input, output], result: None });
        }
        state.unsent.push_back(descriptor);
        self.fill_ring(&mut state);
        self.agenda.schedule(self.agenda.soon(), Due::Turn(self.node));
        descriptor.receipt.slot
    }

    fn fill_ring(&self, State { unsent, positions, .. }: &mut State) {
        while unsent
            .pop_front_if(|descriptor| self.board.push(&mut positions[0], descriptor))
            .is_some()
        {}
    }

    fn collect(&self, slot: u32) -> Option<Outcome> {
        let requests = &mut self.state.borrow_mut().requests;
        let completion = self.board.completion(requests.get(&slot)?.receipt)?;
        let Request { receipt, result, .. } = requests.remove(&slot)?;
        self.agenda.check(result.is_some(), || {
            format!("rank {} saw a completion that the agent had not given", self.rank)
        });
        self.slots.borrow_mut().give_back(receipt);
        Some(completion.outcome().map(|payload| (payload.into(), result.unwrap_or_default())))
    }

    /// `None` if the time comes first.
    pub async fn wait_until(&self, slot: Option<u32>, until: Time) -> Option<Outcome> {
        self.agenda.schedule(until, Due::Rank(self.rank));
        poll_fn(|_| match slot.and_then(|slot| self.collect(slot)) {
            None if self.agenda.now() < until => Poll::Pending,
            outcome => Poll::Ready(outcome),
        })
        .await
    }

    /// Makes the transfers that are due.
    fn copy(
        &self,
        transfers: &mut Vec<(Time, Transfer)>,
        is_dead: bool,
        finished: &mut Vec<Finished>,
    ) {
        for (_, transfer) in transfers.extract_if(.., |(due, _)| *due <= self.agenda.now()) {
            let Transfer { direction, area, offset, window, work } = transfer;
            let own = self.window(&area).part(offset as usize, window.len());
            match direction {
                Direction::FromHost => window.copy_from(&own),
                Direction::ToHost => own.copy_from(&window),
            }
            let outcome =
                if is_dead { Err(error!(RankLost, "its process has ended")) } else { Ok(()) };
            finished.push(Finished { work, outcome });
        }
    }

    /// Returns when it is due.
    fn begin_copy(&self, transfer: &Transfer) -> Time {
        let due = self.agenda.soon();
        self.check_unreturned(&transfer.area, &self.state.borrow().returned);
        self.agenda.schedule(due, Due::Turn(self.node));
        due
    }

    pub async fn wait(&self, slot: u32) -> Outcome {
        self.wait_until(Some(slot), NEVER)
            .await
            .unwrap_or_else(|| Err(error!(TimedOut, "time has ended")))
    }

    pub async fn pause(&self, time: Time) {
        self.wait_until(None, self.agenda.now() + time).await;
    }

    pub fn die(&self) {
        self.state.borrow_mut().is_dead = true;
    }

    pub fn check_returned_buffers(&self) {
        let mut bytes = Vec::new();
        self.state
            .borrow()
            .returned
            .iter()
            .for_each(|area| self.window(area).append_to(&mut bytes));
        let is_untouched = bytes.iter().fold(0, |changes, byte| changes | (byte ^ SPOILT)) == 0;
        self.agenda.check(is_untouched, || {
            format!("a buffer of rank {} was written after it was handed back", self.rank)
        });
    }

    fn check_unreturned(&self, area: &Area, returned: &[Area]) {
        let is_returned = returned.iter().any(|own| own.bytes() > 0 && own.address == area.address);
        self.agenda.check(!is_returned, || {
            format!("a buffer of rank {} was handed back while in use", self.rank)
        });
    }
}

pub struct SimulatedHostLink(pub Rc<Host>);

impl HostLink for SimulatedHostLink {
    fn wakeup_file(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    fn note_wakeup(&mut self) -> bool {
        true
    }

    fn arm(&mut self) -> Readiness {
        Readiness::Armed
    }

    fn disarm(&mut self) {}

    fn next_request(&mut self) -> Result<Option<Descriptor>> {
        let state = &mut *self.0.state.borrow_mut();
        self.0.fill_ring(state);
        self.0.board.pop(&mut state.positions[1])
    }

    fn resolve(&self, area: &Area) -> Result<Region> {
        Ok(if self.0.is_mapped {
            Region::Mapped(self.0.window(area))
        } else {
            Region::Deferred(*area)
        })
    }

    fn start(&mut self, transfer: Transfer) {
        let due = self.0.begin_copy(&transfer);
        self.0.state.borrow_mut().transfers.push((due, transfer));
    }

    fn poll(&mut self, finished: &mut Vec<Finished>) {
        let State { transfers, is_dead, .. } = &mut *self.0.state.borrow_mut();
        self.0.copy(transfers, *is_dead, finished);
    }

    fn take_mover(&mut self, shard: ShardId) -> Option<Box<dyn Mover>> {
        let (taken, bit) = (&mut self.0.state.borrow_mut().movers, 1 << shard.0);
        (std::mem::replace(taken, *taken | bit) & bit == 0)
            .then(|| Box::new(SimulatedMover(self.0.clone(), Vec::new())) as _)
    }

    fn complete(&mut self, slot: u32, completion: &Completion) {
        let host = &self.0;
        let State { requests, transfers, returned, .. } = &mut *host.state.borrow_mut();
        let Some(Request { areas, result: result @ None, .. }) = requests.get_mut(&slot) else {
            return host
                .agenda
                .check(false, || format!("rank {} got a completion for no request", host.rank));
        };
        host.window(&areas[1]).append_to(result.insert(Vec::new()));
        host.board.complete(slot, completion);
        transfers.iter().for_each(|(_, transfer)| host.check_unreturned(&transfer.area, areas));
        for area in areas.iter().filter(|area| area.bytes() > 0) {
            host.window(area).write(&vec![SPOILT; area.bytes() as usize]);
            returned.push(*area);
        }
        host.agenda.schedule(host.agenda.soon(), Due::Rank(host.rank));
    }

    fn flush(&mut self) {}

    fn share(&mut self, _: u32, _: Option<Window>) {}
}

/// It fails now and then, as when a port is lost.
struct SimulatedMover(Rc<Host>, Vec<(Time, Transfer)>);

impl Mover for SimulatedMover {
    fn start(&mut self, transfer: Transfer) {
        self.1.push((self.0.begin_copy(&transfer), transfer));
    }

    fn turn(&mut self, finished: &mut Vec<Finished>) -> bool {
        self.0.copy(&mut self.1, self.0.state.borrow().is_dead, finished);
        !(self.is_busy() && self.0.agenda.one_in(100))
    }

    fn is_busy(&self) -> bool {
        !self.1.is_empty()
    }

    fn close(self: Box<Self>) -> Vec<Transfer> {
        self.1.into_iter().map(|(_, transfer)| transfer).collect()
    }
}
