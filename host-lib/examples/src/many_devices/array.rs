//! One argument's memory on a device, and its journeys. Each method does nothing for the other roles.

use crate::argument::Role;
use crate::{Device, Lane};
use anyhow::Result;
use dpucoll::{Block, Collective, DataType, Op, Request, Team};
use opencl3::memory::Buffer;
use std::ops::Range;

pub struct Array<'a, 'b> {
    pub role: &'b mut Role<'a>,
    pub buffer: Buffer<u8>,
    pub bytes: usize,
    /// Bytes for each index of the range's last dimension.
    pub stride: usize,
}

type Journey = Result<Option<Request<()>>>;

impl Array<'_, '_> {
    fn whole(&self) -> (&Buffer<u8>, Range<usize>) {
        (&self.buffer, 0..self.bytes)
    }

    /// A wave's blocks, and this rank's bytes. Rank 0 works in place on the whole array.
    fn layout(
        &self,
        team: &Team,
        parts: &[Range<usize>],
    ) -> (Vec<Block>, (&Buffer<u8>, Range<usize>)) {
        let bytes = |part: &Range<usize>| part.start * self.stride..part.end * self.stride;
        let block =
            |bytes: Range<usize>| Block { offset: bytes.start as u64, count: bytes.len() as u64 };
        let own =
            if team.rank() == 0 { 0..self.bytes } else { bytes(&parts[team.rank() as usize]) };
        (parts.iter().map(bytes).map(block).collect(), (&self.buffer, own))
    }

    /// Gives rank 0's device the program's array, and the other devices what they start with.
    pub fn start(&mut self, team: &Team, device: &Device, lane: &mut Lane) -> Journey {
        let (first, is_shared): (&[u8], _) = match &*self.role {
            Role::Broadcast(whole) => (whole, true),
            Role::Scatter(whole) => (whole, false),
            // A sum's first value must be counted once, so the other devices start from zero.
            Role::Reduce(_, Op::Sum | Op::BitXor, _) if team.rank() > 0 => {
                return device.write(&mut self.buffer, 0, &vec![0; self.bytes]).map(|()| None);
            }
            Role::Reduce(whole, op, _) => (whole, !matches!(op, Op::Sum | Op::BitXor)),
            Role::Value(_) | Role::Gather(_) => return Ok(None),
        };
        device.write(&mut self.buffer, 0, if team.rank() == 0 { first } else { &[] })?;
        is_shared
            .then(|| {
                lane.enqueue(
                    team,
                    Collective::broadcast(0),
                    DataType::U8,
                    [self.whole(), self.whole()],
                )
            })
            .transpose()
    }

    pub fn scatter(&self, team: &Team, lane: &mut Lane, parts: &[Range<usize>]) -> Journey {
        let Role::Scatter(_) = self.role else { return Ok(None) };
        let (blocks, own) = self.layout(team, parts);
        lane.enqueue(team, Collective::scatterv(0, &blocks), DataType::U8, [own.clone(), own])
            .map(Some)
    }

    pub fn gather(&self, team: &Team, lane: &mut Lane, parts: &[Range<usize>]) -> Journey {
        let Role::Gather(_) = self.role else { return Ok(None) };
        let (blocks, own) = self.layout(team, parts);
        lane.enqueue(team, Collective::gatherv(0, &blocks), DataType::U8, [own.clone(), own])
            .map(Some)
    }

    pub fn reduce(&self, team: &Team, lane: &mut Lane) -> Journey {
        let Role::Reduce(_, op, dtype) = *self.role else { return Ok(None) };
        lane.enqueue(team, Collective::reduce(op, 0), dtype, [self.whole(), self.whole()]).map(Some)
    }

    /// On rank 0, once every journey has ended.
    pub fn hand_back(&mut self, device: &Device) -> Result<()> {
        match self.role {
            Role::Gather(whole) | Role::Reduce(whole, ..) => device.read(&self.buffer, 0, whole),
            _ => Ok(()),
        }
    }
}
