//! Which of a team's agreed operations may move data by credit. Every node favours them in the same order,
//! so the first has what it needs everywhere.

use super::context::Context;
use super::interface::{Effect, Pace, Precedence};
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
    pub fn insert(&mut self, team: TeamKey, id: OperationId, cx: &mut Context) {
        self.0.insert(priority(id));
        // It pushes the later ones back, and the last of them out.
        let ahead = self.0.range(..priority(id)).take(CONCURRENT).count();
        self.announce(team, ahead..CONCURRENT + usize::from(ahead < CONCURRENT), cx);
    }

    pub fn remove(&mut self, team: TeamKey, id: OperationId, cx: &mut Context) {
        if self.0.remove(&priority(id)) {
            self.announce(team, 0..CONCURRENT, cx);
        }
    }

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
