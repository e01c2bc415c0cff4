//! A blocking allreduce across nodes whose agents are on cards, so that only one copy for each node passes through a card.
//!
//! It has three stages. The node's ranks reduce into their first rank's output; that rank posts the sum, and the others
//! post the call with no buffers; and the first rank broadcasts the result. Other nodes cannot tell, so each node decides
//! for itself, and the bits are the same either way.
#![allow(unsafe_code)]

use crate::node::{Buffers, LocalTeam, Task, Timeout, Wish, Work};
use crate::posting::operation::Operation;
use dpucoll_common::call::{Call, Extent};
use dpucoll_common::types::Kind;
use std::borrow::Cow;
use std::sync::Arc;

pub struct Combining {
    team: Arc<LocalTeam>,
    call: Call,
    buffers: Buffers,
    timeout: Option<Timeout>,
    /// The ranks have agreed to combine, so the others count on this one to the end.
    pub has_reduced: bool,
}

impl Combining {
    pub fn new(
        team: Arc<LocalTeam>,
        call: Call,
        buffers: Buffers,
        timeout: Option<Timeout>,
    ) -> Self {
        Self { team, call, buffers, timeout, has_reduced: false }
    }

    fn leads(&self) -> bool {
        self.team.rank() == 0
    }

    /// This rank's call of that kind on the node, with the first rank as its root.
    fn on_node(&self, kind: Kind, in_place: bool) -> (Call, Buffers) {
        let [(input, _), (output, bytes)] = self.buffers.ranges();
        let input = if self.call.in_place || kind == Kind::Broadcast { output } else { input };
        let mut call =
            Call { op: self.call.op, ..Call::new(kind, self.call.dtype, self.call.count) };
        let (reads, writes) = call.uses(dpucoll_common::types::Rank(self.team.rank()));
        call.in_place = in_place && reads && writes;
        let [read, written] =
            [reads && !call.in_place, writes].map(|is_used| if is_used { bytes as u64 } else { 0 });
        // SAFETY: these are the allreduce's own buffers, and nothing is written but its output.
        let buffers = unsafe {
            Buffers::new([input, output], Extent { input: read, output: written }, call.in_place)
        };
        (call, buffers)
    }

    pub fn reduction(&self) -> (Call, Buffers) {
        self.on_node(Kind::Reduce, self.call.in_place)
    }

    /// What this rank gives its agent.
    pub fn operation(&self) -> Operation {
        let whole = Operation::of_call(&self.call, self.buffers);
        match self.has_reduced {
            true => Operation { in_place: true, is_bystander: !self.leads(), ..whole },
            false => whole,
        }
    }

    pub fn broadcast(&self, number: u64) -> Work<'static, Arc<LocalTeam>> {
        let (call, buffers) = self.on_node(Kind::Broadcast, true);
        let task = Task {
            plan: Cow::Owned(self.team.plan_blocking(call)),
            buffers,
            number,
            timeout: self.timeout,
        };
        Work::blocking(self.team.clone(), task, Wish::Here)
    }

    /// For a rank that will not take its part in the broadcast.
    pub fn abandon(&self) {
        if self.has_reduced {
            self.team.fail();
        }
    }
}
