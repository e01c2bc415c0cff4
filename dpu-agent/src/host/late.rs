//! Makes a local link behave as a DPU's does: nothing is mapped, and each copy happens some turns
//! after it was asked for, in an order that a seed decides.

use super::{HostLink, LocalLink, Region, Transfer};
use crate::transfer::{Finished, Readiness};
use dpucoll_common::Result;
use dpucoll_common::descriptor::{Area, Completion, Descriptor};
use dpucoll_common::memory::Window;
use std::os::fd::BorrowedFd;

pub struct LateLink {
    link: LocalLink,
    pending: Vec<Transfer>,
    rng: fastrand::Rng,
}

impl LateLink {
    pub fn new(link: LocalLink, seed: u64) -> Self {
        Self { link, pending: Vec::new(), rng: fastrand::Rng::with_seed(seed) }
    }
}

impl HostLink for LateLink {
    fn wakeup_file(&self) -> Option<BorrowedFd<'_>> {
        self.link.wakeup_file()
    }

    fn note_wakeup(&mut self) -> bool {
        self.link.note_wakeup()
    }

    fn arm(&mut self) -> Readiness {
        if self.pending.is_empty() { self.link.arm() } else { Readiness::Busy }
    }

    fn disarm(&mut self) {
        self.link.disarm();
    }

    fn next_request(&mut self) -> Result<Option<Descriptor>> {
        self.link.next_request()
    }

    fn resolve(&self, area: &Area) -> Result<Region> {
        self.link.resolve(area).map(|_| Region::Deferred(*area))
    }

    fn start(&mut self, transfer: Transfer) {
        self.pending.push(transfer);
    }

    fn poll(&mut self, finished: &mut Vec<Finished>) {
        while !self.pending.is_empty() && self.rng.u8(0..3) > 0 {
            let Transfer { direction, area, offset, window, work } =
                self.pending.swap_remove(self.rng.usize(..self.pending.len()));
            let outcome =
                self.link.resolve(&area).and_then(|region| region.copy(direction, offset, &window));
            finished.push(Finished { work, outcome });
        }
    }

    fn complete(&mut self, slot: u32, completion: &Completion) {
        self.link.complete(slot, completion);
    }

    fn flush(&mut self) {
        self.link.flush();
    }

    fn share(&mut self, key: u32, window: Option<Window>) {
        self.link.share(key, window);
    }
}
