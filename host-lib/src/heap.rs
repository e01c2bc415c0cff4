//! Ordinary memory whose lifetime the preloaded heap layer sees: this session's mappings and
//! registrations of its blocks.
#![allow(unsafe_code)]

use crate::link::{Guard, Link};
use dpucoll_common::descriptor::{Area, Edges};
use dpucoll_common::heap::{self, Heap, Loan, Reach, Use};
use dpucoll_common::lock;
use foldhash::HashMap;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex};

/// A block within the agent's reach: the area of its file or of all its bytes, and what keeps it there.
type Exposed = Arc<(Area, Guard)>;

#[derive(Default)]
struct Known {
    /// By the block's start and id. `None` if it was refused, and is reached as other memory is.
    blocks: HashMap<(usize, u64), Option<Exposed>>,
    retired: u64,
}

pub struct Blocks {
    heap: &'static Heap,
    is_remote: bool,
    known: Mutex<Known>,
}

/// Ends a loan when dropped.
pub struct Borrowed {
    heap: &'static Heap,
    loan: Loan,
    _exposed: Option<Exposed>,
}

impl Drop for Borrowed {
    fn drop(&mut self) {
        (self.heap.end_loan)(self.loan.block, self.loan.id);
    }
}

impl Blocks {
    pub fn new(is_remote: bool) -> Option<Self> {
        heap::find().map(|heap| Self { heap, is_remote, known: Mutex::default() })
    }

    pub fn holds(&self, address: usize, len: usize) -> bool {
        (self.heap.is_movable)(address, len)
    }

    /// `is_owned` says that the operation starts now, and that nothing else may write any of these bytes.
    pub fn borrow(
        &self,
        link: &dyn Link,
        (address, len): (usize, usize),
        is_owned: bool,
    ) -> Option<(Area, Edges, Borrowed)> {
        let reach = match self.is_remote {
            true => Reach::Registration,
            false if is_owned && link.writes_edges() => Reach::File,
            false => Reach::FileAsItIs,
        };
        let mut loan = Loan::default();
        let wanted = Use { address, len, reach: reach as u32, counts: true, stores_edges: true };
        let is_lent = (self.heap.lend)(&wanted, &mut loan);
        let mut known = lock(&self.known);
        // The layer never calls a session, since `free` may be called with any lock held.
        let retired = (self.heap.retired)();
        if std::mem::replace(&mut known.retired, retired) != retired {
            known.blocks.retain(|(block, id), _| (self.heap.is_current)(*block, *id));
        }
        let mut borrowed = is_lent.then(|| Borrowed { heap: self.heap, loan, _exposed: None })?;
        let Loan { id, block, offset, edges, .. } = borrowed.loan;
        let expose = || self.expose(link, &borrowed.loan).map(Arc::new);
        let exposed = known.blocks.entry((block, id)).or_insert_with(expose).clone()?;
        let offset = if self.is_remote { address - block } else { offset };
        let area =
            Area { address: exposed.0.address + offset as u64, len: len as u64, ..exposed.0 };
        borrowed._exposed = Some(exposed);
        Some((area, Edges { address: address as u64, lens: edges }, borrowed))
    }

    fn expose(&self, link: &dyn Link, loan: &Loan) -> Option<(Area, Guard)> {
        if self.is_remote {
            let (area, guard) = link.expose(loan.block, loan.block_len, true).ok()?;
            return Some((area, guard?));
        }
        // SAFETY: the layer keeps the file open while the loan lasts.
        link.share(unsafe { BorrowedFd::borrow_raw(loan.file) }).ok()
    }
}
