//! One argument's memory on a device, and its journeys. Each method does nothing for the other roles.

use crate::Device;
use crate::argument::Role;
use anyhow::Result;
use dpucoll::{Block, Collective, Op, Request, Team};
use opencl3::memory::Buffer;
use std::ops::Range;

pub struct Array<'a, 'b> {
    pub role: &'b mut Role<'a>,
    pub buffer: Buffer<u8>,
    pub bytes: usize,
    /// Bytes for each index of the range's last dimension.
    pub stride: usize,
}

/// With its input and its output.
type Transfer = Request<(Vec<u8>, Vec<u8>)>;

impl Array<'_, '_> {
    /// A wave's blocks, and its bytes within the whole array if this is rank 0.
    fn layout(&self, team: &Team, parts: &[Range<usize>]) -> (Vec<Block>, Range<usize>) {
        let wave = parts[0].start * self.stride..parts[parts.len() - 1].end * self.stride;
        (
            Block::packed(parts.iter().map(|part| (part.len() * self.stride) as u64)),
            if team.rank() == 0 { wave } else { 0..0 },
        )
    }

    /// What the device starts with.
    pub fn start_broadcast(&self, team: &Team) -> Result<Option<Request<Vec<u8>>>> {
        let (mut whole, from) = match &*self.role {
            Role::Broadcast(whole) => (whole.to_vec(), team.clone()),
            // A sum's first value must be counted once, so the other devices start from zero.
            Role::Reduce(whole, Op::Sum | Op::BitXor, _) => (
                if team.rank() == 0 { whole.to_vec() } else { Vec::new() },
                team.subset(&[team.rank()])?,
            ),
            Role::Reduce(whole, ..) => (whole.to_vec(), team.clone()),
            _ => return Ok(None),
        };
        whole.resize(self.bytes, 0);
        Ok(Some(from.post(Collective::broadcast(0), whole)?))
    }

    pub fn start_scatter(&self, team: &Team, parts: &[Range<usize>]) -> Result<Option<Transfer>> {
        let Role::Scatter(whole) = &self.role else { return Ok(None) };
        let (blocks, wave) = self.layout(team, parts);
        let own = vec![0; blocks[team.rank() as usize].count as usize];
        Ok(Some(team.post(Collective::scatterv(0, &blocks), (whole[wave].to_vec(), own))?))
    }

    pub fn start_gather(
        &self,
        team: &Team,
        device: &Device,
        parts: &[Range<usize>],
    ) -> Result<Option<Transfer>> {
        let Role::Gather(_) = self.role else { return Ok(None) };
        let ((blocks, wave), part) = (self.layout(team, parts), &parts[team.rank() as usize]);
        let mut own = vec![0; part.len() * self.stride];
        device.read(&self.buffer, part.start * self.stride, &mut own)?;
        Ok(Some(team.post(Collective::gatherv(0, &blocks), (own, vec![0; wave.len()]))?))
    }

    pub fn reduce(&mut self, team: &Team, device: &Device) -> Result<()> {
        if let Role::Reduce(whole, op, reduce) = self.role {
            let mut own = vec![0; self.bytes];
            device.read(&self.buffer, 0, &mut own)?;
            reduce(team, *op, &mut own)?;
            if team.rank() == 0 {
                whole.copy_from_slice(&own);
            }
        }
        Ok(())
    }
}
