//! Answers for nodes that would otherwise wait for a team which this agent takes no part in.

use super::context::Context;
use crate::wire::{FrameKind, Message, Notice, Peer, TeamKey};
use dpucoll_common::Error;

pub fn disown_frame(frame: &Message, cause: Error, cx: &mut Context) {
    if frame.kind != FrameKind::Eager {
        cx.notify(&frame.peer, frame.header.team, &Notice::Failed(cause));
    }
}

pub fn disown_notice(
    (peer, team, notice): (&Peer, TeamKey, &Notice),
    cause: Error,
    cx: &mut Context,
) {
    match notice {
        Notice::RollCall(_) | Notice::Shrink(_) | Notice::Serving => {
            cx.notify(peer, team, &Notice::Retired(cause))
        }
        Notice::Greet => cx.notify(peer, team, &Notice::Failed(cause)),
        _ => {}
    }
}
