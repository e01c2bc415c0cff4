//! Takes any bytes as far through each of our parsers as they go, for the property tests and for
//! `tests/fuzz`. Each returns whether it accepted them, and panics only if a promise is broken.

use crate::fabric::{Inbound, Link, TcpLink};
use crate::protocol::{Group, SessionId};
use crate::schedule::{Action, Helpers, Place, Program, Side, Span, Topology, Tree, Tuning};
use crate::transfer::WorkId;
use crate::wire::{FrameKind, Header, Message, Notice, Signature};
use dpucoll_common::call::Call;
use dpucoll_common::control::{Inbox, Reply, Request};
use dpucoll_common::descriptor::{Completion, Descriptor};
use dpucoll_common::limits::MAX_REQUEST_BYTES;
use dpucoll_common::memory::{Mapping, Window};
use dpucoll_common::team::{JoinRequest, TeamId};
use dpucoll_common::types::{Kind, Rank};
use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::os::unix::net::UnixStream;

/// No more than a socket holds unread.
const MOST_BYTES: usize = 32 << 10;

/// A descriptor and its side area. The program of one that is accepted must stay inside its buffers.
pub fn descriptor(bytes: &[u8]) -> bool {
    if let Some(completion) = bytes.first_chunk::<{ size_of::<Completion>() }>() {
        let _ = bytemuck::pod_read_unaligned::<Completion>(completion).outcome();
    }
    let Some((head, side)) = bytes.split_first_chunk::<{ size_of::<Descriptor>() }>() else {
        return false;
    };
    let descriptor: Descriptor = bytemuck::pod_read_unaligned(head);
    let Ok(call) = descriptor.call(side, Rank(0), 2) else { return false };
    let Ok(extent) = call.check(Rank(0), 2) else { return false };
    // The agreement refuses a rank that disagrees with itself, before any program is made.
    let sends_itself =
        |call: &Call| call.input_block(Rank(0)).count == call.output_block(Rank(0)).count;
    if call.kind.is_point_to_point() || (call.kind == Kind::Alltoallv && !sends_itself(&call)) {
        return true;
    }
    let (mut topology, tuning) = (
        Topology::blocks(2, 2),
        Tuning {
            chunk_bytes: 4096,
            overrides: Default::default(),
            shards: 0,
            latency: Default::default(),
        },
    );
    match descriptor.team % 4 {
        0 => topology = topology.with_helpers(Helpers::Aggregators(Tree::single(2))),
        2 => topology = topology.with_helpers(Helpers::Cards),
        _ => {}
    }
    let program = Program::new(
        tuning.choose(&topology, &call),
        &topology,
        topology.node_of(Rank(0)),
        std::slice::from_ref(&call),
        |_, _| false,
    );
    for (routine, instruction) in program
        .routines
        .iter()
        .flat_map(|routine| routine.instructions.iter().map(move |i| (routine, i)))
    {
        if let Action::Fetch { from: span, to: Place::Slot(_) } | Action::Store { to: span, .. } =
            instruction.action
        {
            let Span { side, offset, .. } = span;
            assert!(
                (offset + routine.count) * call.dtype.size() as u64
                    <= if side == Side::Input { extent.input } else { extent.output }
            );
        }
    }
    true
}

/// A control message, through a real socket; a request to join; or a team id.
pub fn control(bytes: &[u8]) -> std::io::Result<bool> {
    fn reads<T: serde::de::DeserializeOwned>(bytes: &[u8]) -> std::io::Result<bool> {
        let (mut writer, reader) = UnixStream::pair()?;
        writer.write_all(&bytes[..bytes.len().min(MOST_BYTES)])?;
        drop(writer);
        Ok(Inbox::new(MAX_REQUEST_BYTES)
            .read::<T>(&std::os::fd::OwnedFd::from(reader).into())
            .is_ok())
    }
    let joins = serde_json::from_slice::<JoinRequest>(bytes).is_ok_and(|request| {
        request.check().is_ok() && request.algorithms.parse::<crate::schedule::Overrides>().is_ok()
    });
    Ok(reads::<Request>(bytes)?
        | reads::<Reply>(bytes)?
        | joins
        | String::from_utf8_lossy(bytes).parse::<TeamId>().is_ok())
}

/// A stream of fabric frames, through a real connection.
pub fn frames(bytes: &[u8]) -> anyhow::Result<bool> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let mut writer = TcpStream::connect(listener.local_addr()?)?;
    let mut link = TcpLink::new(std::os::fd::OwnedFd::from(listener.accept()?.0).into())?;
    let bytes = &bytes[..bytes.len().min(MOST_BYTES)];
    writer.write_all(bytes)?;
    // A reset leaves no port waiting.
    socket2::SockRef::from(&writer).set_linger(Some(std::time::Duration::ZERO))?;

    let (room, mut messages, mut read) = (Window::from(Mapping::anonymous(4096)?), Vec::new(), 0);
    let work = WorkId::SideArea(SessionId::default());
    let destination_of =
        &mut |_: &_, header: &Header| Some((room.get(0, header.len as usize)?, work));
    while read < bytes.len() {
        link.note_wakeup();
        let Ok(more) = link.receive(&mut Inbound {
            peer: &"peer:1".into(),
            messages: &mut messages,
            finished: &mut Vec::new(),
            destination_of,
        }) else {
            return Ok(false);
        };
        read += more;
    }
    assert!(messages.iter().map(|message| message.body.len()).sum::<usize>() <= bytes.len());
    Ok(!messages.is_empty() && messages.iter().all(is_sound))
}

fn is_sound(message: &Message) -> bool {
    match (message.kind, serde_json::from_slice(&message.body)) {
        (FrameKind::Notice, Ok(Notice::Formed(roster))) => {
            Group::of_team(message.header.team, *roster, &message.peer).is_ok()
        }
        (FrameKind::Notice, notice) => notice.is_ok(),
        _ => Signature::parse(&message.body).is_ok_and(|(signature, _)| {
            !signature.to_string().is_empty() && signature.call_at_helper(3).is_ok()
        }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use dpucoll_common::call::Block;
    use dpucoll_common::types::DataType;
    use strum::VariantArray;

    /// Each sample must be accepted, and of its damaged copies some must be and some not.
    fn survives_damage(samples: &[Vec<u8>], rounds: usize, parse: fn(&[u8]) -> bool) {
        assert!(samples.iter().all(|sample| parse(sample)));
        let rng = &mut fastrand::Rng::with_seed(7);
        let mut damaged = || {
            let mut bytes = rng.choice(samples).unwrap().clone();
            for _ in 0..rng.usize(1..4) {
                let (at, any) = (rng.usize(..bytes.len()), rng.u8(..));
                match rng.u8(..8) {
                    0 => bytes.truncate(at + 1),
                    1 => bytes[at..].iter_mut().take(8).for_each(|byte| *byte = 0xff),
                    _ => bytes[at] = [0, 1, b'9', any][rng.usize(..4)],
                }
            }
            bytes
        };
        assert!((1..rounds).contains(&(0..rounds).filter(|_| parse(&damaged())).count()));
    }

    #[test]
    fn no_descriptor_panics_or_reaches_outside_its_buffers() {
        let sample = |kind: &Kind| {
            let call = Call::new(*kind, DataType::F32, 5);
            let lists =
                <[bool; 2]>::from(call.lists(Rank(0))).into_iter().filter(|is_listed| *is_listed);
            let side: Vec<Block> = lists.flat_map(|_| Block::packed([5, 9])).collect();
            [bytemuck::bytes_of(&Descriptor::operate(1, &call)), bytemuck::cast_slice(&side)]
                .concat()
        };
        survives_damage(
            &Kind::VARIANTS.iter().map(sample).collect::<Vec<_>>(),
            200_000,
            descriptor,
        );
    }

    #[test]
    fn no_control_message_panics() {
        let id = format!("{}@node1:7460", "0a".repeat(16));
        let join = r#"{"origin":{"Survivors":{"parent":1}},"rank":1,"job_rank":1,"is_lazy":false,"size":20,"name":"n","algorithms":"broadcast=ring"}"#;
        let share = dpucoll_common::control::encode(&Request::Share { key: 1234 }).unwrap();
        survives_damage(&[share, join.into(), id.into()], 5000, |bytes| control(bytes).unwrap());
    }

    #[test]
    fn no_stream_of_frames_panics() {
        let frame = |kind, body: &[u8]| {
            let mut header = Header::new(kind, Default::default());
            header.len = body.len() as u32;
            [bytemuck::bytes_of(&header), body].concat()
        };
        let roster = br#"{"Formed":{"agents":[["peer:1",1],["b1:2",2]],"agent_of":[[0,3,2]],"racks":[[0,1,2],[1,1,1]],"helpers":[["h1:3",2]],"parents":[[3,2,2]],"tuning":{"chunk_bytes":8192,"overrides":{},"shards":2,"latency":6},"serial":7}}"#;
        let stream = [
            frame(FrameKind::Bulk, &[1; 90]),
            frame(FrameKind::Notice, roster),
            frame(FrameKind::Signature, &[0; 40]),
        ];
        survives_damage(&[stream.concat()], 3000, |bytes| frames(bytes).unwrap());
    }
}
