//! A small allgather over the host MPI.
//!
//! A posted one is a message from each rank to every other, all sent as it starts. With no second round, no rank depends
//! on another's calling this layer again.

use super::waiting::POLLS_BETWEEN_YIELDS;
use crate::call::Form;
use crate::host::{ABI, SUCCESS, Word, array, out};
use crate::job::JOB;
use crate::job::communicators::Communicator;
use crate::job::tiers::{FEW_RANKS, Tag};
use dpucoll::Result;
use dpucoll_common::{ensure, error};
use smallvec::{SmallVec, smallvec};
use std::time::{Duration, Instant};

pub struct OverHost {
    is_blocking: bool,
    /// A persistent one may start in any order, so it has tags of its own, by rank.
    own_tags: Option<(Tag, Vec<u16>)>,
    requests: SmallVec<[Word; 2]>,
    has_failed: bool,
}

impl OverHost {
    /// For a persistent one, every rank calls this together.
    pub fn new(communicator: &Communicator, form: Form) -> Result<Self> {
        let mut own_tags = None;
        if let Form::Persistent(_) = form {
            let (tag, mut tags): (_, SmallVec<[u16; FEW_RANKS]>) =
                (Tag::new(), smallvec![0; communicator.size() as usize]);
            let mut own = tag.number().unwrap_or(u16::MAX);
            host!(
                "Allgather",
                out(&mut own),
                2,
                ABI.byte,
                array(&mut tags),
                2,
                ABI.byte,
                communicator.handle
            );
            ensure!(
                !tags.contains(&u16::MAX),
                LimitReached,
                "a rank has too many persistent collectives"
            );
            own_tags = Some((tag, tags.to_vec()));
        }
        Ok(Self {
            is_blocking: form == Form::Blocking,
            own_tags,
            requests: SmallVec::new(),
            has_failed: false,
        })
    }

    /// Each rank has a block of `bytes` from `start`, and this rank's is filled.
    ///
    /// # Safety
    /// The blocks must stay valid until it has finished.
    #[allow(unsafe_code)]
    pub unsafe fn start(&mut self, communicator: &Communicator, start: Word, bytes: usize) {
        let (byte, own) = (ABI.byte, communicator.rank as usize);
        let Some((job, tiers)) =
            JOB.get().zip(communicator.tiers.as_ref()).filter(|_| !self.is_blocking)
        else {
            let code =
                host!("Allgather", ABI.in_place, 0, byte, start, bytes, byte, communicator.handle);
            self.has_failed = code != SUCCESS;
            return;
        };
        let (tags, ranks) =
            (self.own_tags.as_ref().map_or(&tiers.tags, |own| &own.1), &communicator.members.ranks);
        let others = (1..ranks.len()).map(|distance| (own + distance) % ranks.len());
        // SAFETY: by this function's contract.
        let send = |to: usize| unsafe { job.send(start + own * bytes, bytes, ranks[to], tags[to]) };
        // SAFETY: as above.
        let receive = |from: usize| unsafe {
            job.receive(start + from * bytes, bytes, ranks[from], tags[own])
        };
        for request in others.clone().map(send).chain(others.map(receive)) {
            self.has_failed |= request.is_none();
            self.requests.extend(request);
        }
    }

    /// The outcome, if it has finished within `patience`. It moves only while MPI is polled, so this does not sleep.
    pub fn wait(&mut self, patience: Duration) -> Option<Result<()>> {
        let (mut since, mut polls) = (None, 0);
        while let Some(request) = self.requests.last_mut() {
            let mut is_done = 0i32;
            let code = host!("Test", out(request), out(&mut is_done), ABI.no_status);
            self.has_failed |= code != SUCCESS;
            polls += 1;
            if code != SUCCESS || is_done != 0 {
                self.requests.pop();
            } else if patience.is_zero() {
                return None;
            } else if polls % POLLS_BETWEEN_YIELDS == 0 {
                std::thread::yield_now();
                if since.get_or_insert_with(Instant::now).elapsed() >= patience {
                    return None;
                }
            }
        }
        let failure = || error!(RankLost, "MPI cannot reach every rank, or their calls disagree");
        Some(if self.has_failed { Err(failure()) } else { Ok(()) })
    }
}
