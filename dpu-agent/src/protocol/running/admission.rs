//! Which of a team's agreed operations may move data by credit. Every node favours them in the same order,
//! so the first has what it needs everywhere.
//!
//! The first is `First`, the next few are `Following`, and the rest are `Waiting`. An operation is told whenever its
//! place changes, also when an earlier one pushes it back.

use crate::protocol::context::Context;
use crate::protocol::interface::{Effect, Pace, Precedence};
use crate::wire::TeamKey;
use dpucoll_common::descriptor::{Lane, OperationId};
use std::collections::BTreeSet;

const CONCURRENT: usize = 8;

/// Sequence comes first, so that no lane starves another.
pub fn priority(id: OperationId) -> (u64, Lane) {
    (id.sequence, id.lane)
}

#[derive(Default)]
pub struct Admission(BTreeSet<(u64, Lane)>);

impl Admission {
    /// Queues an operation that has been agreed, and tells those whose place that changes.
    pub fn insert(&mut self, team: TeamKey, id: OperationId, cx: &mut Context) {
        self.0.insert(priority(id));
        // It pushes the later ones back, and the last of them out.
        let ahead = self.0.range(..priority(id)).take(CONCURRENT).count();
        self.announce(team, ahead..CONCURRENT + usize::from(ahead < CONCURRENT), cx);
    }

    /// Takes out one that has ended, and lets the next in.
    pub fn remove(&mut self, team: TeamKey, id: OperationId, cx: &mut Context) {
        if self.0.remove(&priority(id)) {
            self.announce(team, 0..CONCURRENT, cx);
        }
    }

    /// For a team that has failed. Nobody is told.
    pub fn clear(&mut self) {
        self.0.clear();
    }

    fn announce(&self, team: TeamKey, places: std::ops::Range<usize>, cx: &mut Context) {
        for (place, &(sequence, lane)) in
            self.0.iter().enumerate().take(places.end).skip(places.start)
        {
            let precedence = match place {
                0 => Precedence::First,
                CONCURRENT => Precedence::Waiting,
                _ => Precedence::Following,
            };
            cx.emit(Effect::Pace(
                (team, OperationId { lane, sequence }),
                Pace::Credited(precedence),
            ));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::examples::{config, context, ordinary};

    #[test]
    fn an_earlier_operation_takes_the_first_place_and_pushes_the_last_out() {
        let (mut admission, team, cx) =
            (Admission::default(), TeamKey::default(), &mut context(config(0)));
        let told = |cx: &mut Context, sequence, precedence| {
            let is_it = |effect: &Effect| matches!(effect, Effect::Pace(key, pace) if key.1 == ordinary(sequence) && *pace == Pace::Credited(precedence));
            cx.effects.iter().any(is_it)
        };
        (1..=CONCURRENT as u64).for_each(|sequence| admission.insert(team, ordinary(sequence), cx));
        cx.effects.clear();
        admission.insert(team, ordinary(0), cx);
        assert!(
            told(cx, 0, Precedence::First)
                && told(cx, 1, Precedence::Following)
                && told(cx, CONCURRENT as u64, Precedence::Waiting)
        );
        admission.remove(team, ordinary(0), cx);
        assert!(
            told(cx, 1, Precedence::First) && told(cx, CONCURRENT as u64, Precedence::Following)
        );
    }
}
