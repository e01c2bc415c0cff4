//! A team's latest programs. Solvers and trainers repeat a few calls.

use crate::protocol::group::Group;
use crate::schedule::{Program, Side};
use dpucoll_common::call::Call;
use std::collections::VecDeque;
use std::sync::Arc;

const KEPT: usize = 8;

struct Cached {
    calls: Vec<Call>,
    mapped: Vec<[bool; 2]>,
    program: Arc<Program>,
}

#[derive(Default)]
pub struct Programs(VecDeque<Cached>);

impl Programs {
    /// The program for the local ranks' calls, which agree, and whether it has only now been made.
    pub fn get(
        &mut self,
        group: &Group,
        calls: &[Call],
        mapped: &[[bool; 2]],
    ) -> (Arc<Program>, bool) {
        let is_same = |cached: &&Cached| cached.calls == calls && cached.mapped == mapped;
        if let Some(cached) = self.0.iter().find(is_same) {
            return (cached.program.clone(), false);
        }
        let choice = group.tuning.choose(&group.topology, &calls[0]);
        let is_mapped = |local: usize, side| mapped[local][usize::from(side == Side::Output)];
        let is_for_node = calls.len() < group.topology.ranks_on(group.node).len();
        let of_nodes = is_for_node.then(|| group.topology.with_one_rank_on_each());
        let topology = of_nodes.as_ref().unwrap_or(&group.topology);
        let program = Arc::new(Program::new(choice, topology, group.node, calls, is_mapped));
        self.0.truncate(KEPT - 1);
        self.0.push_front(Cached {
            calls: calls.into(),
            mapped: mapped.into(),
            program: program.clone(),
        });
        (program, true)
    }
}
