//! Rewrites any reduction's flow so that what it sends is packed.
//!
//! A value that has been sent is from then on what its receivers unpack, and so is every result of an allreduce.
//! So all nodes go on from the same bits. A value that is only passed on is not rounded again.

use super::builder::{Flow, Piece, Step, Value};
use dpucoll_common::types::Kind;
use dpucoll_reduce::Form;

/// A value of the flow as it was written, in the new one.
#[derive(Clone, Copy, Default)]
struct Forms {
    plain: Option<Value>,
    packed: Option<Value>,
}

struct Rewriting<'a> {
    flow: Flow<'a>,
    values: Vec<Forms>,
}

pub fn compress(mut flow: Flow<'_>) -> Flow<'_> {
    let (steps, counts) = (std::mem::take(&mut flow.steps), std::mem::take(&mut flow.counts));
    let is_shared = flow.site.shared().kind == Kind::Allreduce;
    let mut new = Rewriting { flow, values: Vec::new() };
    for (step, count) in steps.into_iter().zip(counts) {
        let is_received = matches!(step, Step::Receive(..));
        let step = match step {
            Step::Read(_) => step,
            Step::Join(pieces) => {
                let piece = |piece: Piece| Piece { value: new.plain(piece.value), ..piece };
                Step::Join(pieces.into_iter().map(piece).collect())
            }
            Step::Reduce(operands, stage) => Step::Reduce(
                operands.into_iter().map(|operand| new.plain(operand)).collect(),
                stage,
            ),
            Step::Send(value, to, _) => Step::Send(new.packed(value), to, Form::Packed),
            Step::Receive(from, _) => Step::Receive(from, Form::Packed),
            Step::Write(value, spans) => {
                if is_shared {
                    new.packed(value);
                }
                Step::Write(new.plain(value), spans)
            }
        };
        let value = Some(new.flow.push(step, count));
        let (plain, packed) = if is_received { (None, value) } else { (value, None) };
        new.values.push(Forms { plain, packed });
    }
    new.flow
}

impl Rewriting<'_> {
    fn plain(&mut self, Value(old): Value) -> Value {
        let Forms { plain, packed } = &mut self.values[old];
        *plain.get_or_insert_with(|| self.flow.convert(*packed, Form::Packed, Form::Element))
    }

    fn packed(&mut self, Value(old): Value) -> Value {
        let Forms { plain, packed } = &mut self.values[old];
        *packed.get_or_insert_with(|| self.flow.convert(plain.take(), Form::Element, Form::Packed))
    }
}

impl Flow<'_> {
    fn convert(&mut self, value: Option<Value>, from: Form, to: Form) -> Value {
        let count = value.map_or(0, |value| self.counts[value.0]);
        self.push(Step::Reduce(Vec::from_iter(value), dpucoll_reduce::Stage { from, to }), count)
    }
}
