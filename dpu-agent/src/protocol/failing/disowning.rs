//! Answers for nodes that would otherwise wait for a team which this agent takes no part in.

use crate::protocol::context::Context;
use crate::wire::{FrameKind, Message, Notice, Peer, TeamKey};
use dpucoll_common::Error;

/// Tells its sender that the team has failed. Data gets no answer, since its signature does.
pub fn disown_frame(frame: &Message, cause: Error, cx: &mut Context) {
    if frame.kind != FrameKind::Eager {
        cx.notify(&frame.peer, frame.header.team, &Notice::Failed(cause));
    }
}

/// Answers the notices whose senders wait for an answer.
pub fn disown_notice(peer: &Peer, team: TeamKey, notice: &Notice, cause: Error, cx: &mut Context) {
    match notice {
        Notice::RollCall(_) | Notice::Shrink(_) | Notice::Serving => {
            cx.notify(peer, team, &Notice::Retired(cause))
        }
        Notice::Greet => cx.notify(peer, team, &Notice::Failed(cause)),
        _ => {}
    }
}
