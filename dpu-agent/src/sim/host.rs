//! A rank's side of its session, and the host link to it. Buffers are spoilt the moment that they are handed
//! back, so that any later use of them shows.

use super::agenda::{Agenda, Due, NEVER, Time};
use crate::host::{Direction, HostLink, Region, Transfer};
use crate::transfer::{Finished, Readiness};
use dpucoll_common::descriptor::{Area, Completion, Descriptor, Receipt, Space, Verb};
use dpucoll_common::memory::Window;
use dpucoll_common::{Result, error};
use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::future::poll_fn;
use std::os::fd::BorrowedFd;
use std::rc::Rc;
use std::task::Poll;

pub const SLOTS: u32 = 64;
const SPOILT: u8 = 0xdd;

/// A completion's payload, and what the output held at that moment.
pub type Outcome = Result<(Vec<u8>, Vec<u8>)>;

#[derive(Default)]
struct State {
    ring: VecDeque<Descriptor>,
    /// By slot: the input and the output, and the outcome once there is one.
    requests: BTreeMap<u32, ([Area; 2], Option<Outcome>)>,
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
    state: RefCell<State>,
}

impl Host {
    pub fn new(agenda: Rc<Agenda>, (rank, node): (usize, usize), is_mapped: bool) -> Rc<Self> {
        Rc::new(Self { agenda, rank, node, is_mapped, state: RefCell::default() })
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
        let slot = (0..SLOTS).find(|slot| !state.requests.contains_key(slot)).unwrap_or(SLOTS);
        descriptor.receipt = Receipt { slot, serial: 1 };
        if descriptor.verb != Verb::Leave as u8 {
            state.requests.insert(slot, ([descriptor.input, descriptor.output], None));
        }
        state.ring.push_back(descriptor);
        self.agenda.schedule(self.agenda.soon(), Due::Turn(self.node));
        slot
    }

    /// `None` if the time comes first.
    pub async fn wait_until(&self, slot: Option<u32>, until: Time) -> Option<Outcome> {
        self.agenda.schedule(until, Due::Rank(self.rank));
        poll_fn(|_| {
            let requests = &mut self.state.borrow_mut().requests;
            match slot.filter(|slot| requests.get(slot).is_some_and(|request| request.1.is_some()))
            {
                Some(slot) => Poll::Ready(requests.remove(&slot).and_then(|request| request.1)),
                None if self.agenda.now() >= until => Poll::Ready(None),
                None => Poll::Pending,
            }
        })
        .await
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
        Ok(self.0.state.borrow_mut().ring.pop_front())
    }

    fn resolve(&self, area: &Area) -> Result<Region> {
        Ok(if self.0.is_mapped {
            Region::Mapped(self.0.window(area))
        } else {
            Region::Deferred(*area)
        })
    }

    fn start(&mut self, transfer: Transfer) {
        let (host, due) = (&self.0, self.0.agenda.soon());
        let mut state = host.state.borrow_mut();
        host.check_unreturned(&transfer.area, &state.returned);
        state.transfers.push((due, transfer));
        host.agenda.schedule(due, Due::Turn(host.node));
    }

    fn poll(&mut self, finished: &mut Vec<Finished>) {
        let State { transfers, is_dead, .. } = &mut *self.0.state.borrow_mut();
        for (_, transfer) in transfers.extract_if(.., |(due, _)| *due <= self.0.agenda.now()) {
            let Transfer { direction, area, offset, window, work } = transfer;
            let own = self.0.window(&area).part(offset as usize, window.len());
            match direction {
                Direction::FromHost => window.copy_from(&own),
                Direction::ToHost => own.copy_from(&window),
            }
            let outcome =
                if *is_dead { Err(error!(RankLost, "its process has ended")) } else { Ok(()) };
            finished.push(Finished { work, outcome });
        }
    }

    fn complete(&mut self, slot: u32, completion: &Completion) {
        let host = &self.0;
        let State { requests, transfers, returned, .. } = &mut *host.state.borrow_mut();
        let Some((areas, outcome @ None)) = requests.get_mut(&slot) else {
            return host
                .agenda
                .check(false, || format!("rank {} got a completion for no request", host.rank));
        };
        let mut output = Vec::new();
        host.window(&areas[1]).append_to(&mut output);
        *outcome = Some(completion.outcome().map(|payload| (payload.into(), output)));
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
