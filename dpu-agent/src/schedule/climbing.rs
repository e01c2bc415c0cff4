//! A flow's way up a team's `levels`, and down again. Where cards help, a node's card holds flows in its place,
//! and the lowest circle's members send to that card straight from their hosts.

use super::builder::{Flow, Value};
use super::levels::Circle;
use super::topology::NodeId;
use dpucoll_common::types::Op;
use dpucoll_reduce::Form;

impl Flow<'_> {
    /// In which a node's operand travels. Most bytes cross the lowest level, so 16-bit floats widen only after it.
    /// An average cannot wait, since it scales as it widens.
    pub fn first_form(&self) -> Form {
        let reducer = self.site.reducer;
        let widens_late = !reducer.input_is_partial() && reducer.op != Op::Average;
        if widens_late { Form::Element } else { Form::Partial }
    }

    pub fn first_operand(&mut self, offset: u64) -> Value {
        match (self.site.local_ranks(), self.first_form()) {
            ([only], Form::Element) => self.read(*only, offset),
            (_, form) => self.reduce_locally(offset, form),
        }
    }

    pub fn top_holder(&self, turn: u32) -> NodeId {
        let topology = self.site.topology;
        let node = topology.levels().top_holder(turn);
        if self.site.uses_cards { topology.card_of(node) } else { node }
    }

    fn circles(&self, turn: u32) -> Vec<Circle> {
        let (topology, own) = (self.site.topology, self.site.node);
        if !self.site.uses_cards {
            return topology.levels().climb(own, turn);
        }
        let mut circles = topology.levels().climb(topology.parent(own).unwrap_or(own), turn);
        for (level, Circle { members, holder, .. }) in circles.iter_mut().enumerate() {
            let cards = members.iter_mut().filter(|_| level > 0).chain([holder]);
            cards.for_each(|member| *member = topology.card_of(*member));
        }
        if circles.first().is_some_and(|lowest| lowest.holder != own) {
            circles.truncate(usize::from(!topology.is_helper(own)));
        }
        circles
    }

    /// Reduces every rank's input at `offset`, and returns the result on the turn's top holder.
    pub fn collect_up_levels(&mut self, turn: u32, offset: u64) -> Option<Value> {
        let (topology, node, mut form) = (self.site.topology, self.site.node, self.first_form());
        if topology.node_count() == 1 {
            return Some(self.reduce_locally(offset, Form::Element));
        }
        let mut held = (!topology.is_helper(node)).then(|| self.first_operand(offset));
        for Circle { members, holder, is_top } in self.circles(turn) {
            if holder != node {
                self.send(held?, holder, form);
                return None;
            }
            let operand = |from| if from == node { held } else { Some(self.receive(from, form)) };
            let operands: Vec<_> = members.into_iter().filter_map(operand).collect();
            let to = if is_top { Form::Element } else { Form::Partial };
            held = Some(match operands[..] {
                [only] if form == to => only,
                _ => self.combine(operands, form, to),
            });
            form = to;
        }
        held
    }

    /// Moves what the turn's top holder has `held` to every node.
    pub fn spread_down_levels(&mut self, turn: u32, mut held: Option<Value>) -> Option<Value> {
        let node = self.site.node;
        for Circle { members, holder, .. } in self.circles(turn).into_iter().rev() {
            if holder != node {
                held = Some(self.receive(holder, Form::Element));
                continue;
            }
            for member in members.into_iter().filter(|member| *member != node) {
                self.send(held?, member, Form::Element);
            }
        }
        held
    }
}
