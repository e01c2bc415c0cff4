//! Building a kernel on every rank, and running it wave by wave.
#![allow(unsafe_code)]

use crate::argument::Role;
use crate::array::Array;
use crate::division::{WAVES, divide};
use crate::{Argument, Device, Lane, Mark};
use anyhow::{Result, anyhow, bail, ensure};
use dpucoll::{Collective, Op, Request, Team};
use opencl3::memory::ClMem;
use opencl3::program::Program;
use std::collections::VecDeque;
use std::ops::Range;
use std::time::Instant;

pub struct Kernel {
    kernel: opencl3::kernel::Kernel,
    device: Device,
    team: Team,
    /// Each rank's indices per second, which carry over to the next run.
    speeds: Vec<f64>,
}

/// The first rank's error, on every rank.
fn agree<T>(team: &Team, outcome: Result<T>) -> Result<T> {
    let text = outcome
        .as_ref()
        .err()
        .map_or(String::new(), |error| format!("rank {}: {error:#}", team.rank()));
    let mut lengths = vec![0; team.size() as usize];
    team.run(Collective::allgather(), (&[text.len() as u64], &mut lengths))?;
    let Some(first) = lengths.iter().position(|length| *length > 0) else { return outcome };
    let mut bytes = text.into_bytes();
    bytes.resize(lengths[first] as usize, 0);
    team.run(Collective::broadcast(first as u32), &mut bytes)?;
    bail!("{}", String::from_utf8_lossy(&bytes))
}

impl Kernel {
    /// Every rank calls it. If the source does not build on one, all get the compiler's log.
    pub fn build(team: &Team, source: &str, name: &str) -> Result<Self> {
        let build = || {
            let device = Device::open()?;
            let program = Program::create_and_build_from_source(&device.context, source, "")
                .map_err(|log| anyhow!("{log}"))?;
            ensure!(
                program.kernel_names().split(';').any(|known| known == name),
                "the source has no kernel {name:?}"
            );
            Ok((opencl3::kernel::Kernel::create(&program, name)?, device))
        };
        let (kernel, device) = agree(team, build())?;
        Ok(Self {
            kernel,
            device,
            team: team.duplicate()?,
            speeds: vec![1.0; team.size() as usize],
        })
    }

    /// Every rank calls it, with the same index range and work-group size. Returns how many indices of
    /// the last dimension this rank's device took.
    ///
    /// # Safety
    /// The kernel must stay within its arrays: on a CPU device, it runs in this process.
    pub unsafe fn run(
        &mut self,
        range: &[usize],
        group: &[usize],
        arguments: &mut [Argument<'_>],
    ) -> Result<usize> {
        let fits = |(extent, group): (&usize, &usize)| {
            *extent > 0 && extent.checked_rem(*group) == Some(0)
        };
        ensure!(
            (1..=3).contains(&range.len())
                && range.len() == group.len()
                && range.iter().zip(group).all(fits),
            "work-groups of {group:?} do not tile {range:?}"
        );
        let mut sizes: Vec<_> =
            arguments.iter().map(|argument| argument.bytes().len() as u64).collect();
        self.team.run(Collective::broadcast(0), &mut sizes)?;
        let bind = |((argument, bytes), index)| {
            self.bind(index, argument, bytes as usize, range[range.len() - 1])
        };
        let mut arrays = agree(
            &self.team,
            arguments.iter_mut().zip(sizes).zip(0..).map(bind).collect::<Result<Vec<_>>>(),
        )?;
        // The other ranks would wait for one that fails on its own.
        self.run_waves(range, group, &mut arrays).inspect_err(|_| _ = self.team.abort())
    }

    fn bind<'a, 'b>(
        &self,
        index: u32,
        argument: &'b mut Argument<'a>,
        bytes: usize,
        indices: usize,
    ) -> Result<Array<'a, 'b>> {
        let (role, buffer) = (&mut argument.0, self.device.buffer(bytes)?);
        ensure!(
            !matches!(role, Role::Scatter(_) | Role::Gather(_)) || bytes.is_multiple_of(indices),
            "argument {index} does not divide among {indices} indices"
        );
        ensure!(
            !matches!(role, Role::Reduce(_, Op::Product | Op::Average, _)),
            "argument {index} cannot be reduced with that op"
        );
        let handle = buffer.get();
        let (size, value) = match role {
            Role::Value(bytes) => (bytes.len(), bytes.as_ptr().cast()),
            _ => (size_of_val(&handle), (&raw const handle).cast()),
        };
        // SAFETY: the value has that size, and OpenCL copies it.
        unsafe { opencl3::kernel::set_kernel_arg(self.kernel.get(), index, size, value) }
            .map_err(|code| anyhow!("the kernel refuses argument {index}: error {code}"))?;
        Ok(Array { role, buffer, bytes, stride: bytes / indices })
    }

    fn run_waves(
        &mut self,
        range: &[usize],
        group: &[usize],
        arrays: &mut [Array<'_, '_>],
    ) -> Result<usize> {
        let (team, grain, rank) =
            (self.team.clone(), group[group.len() - 1], self.team.rank() as usize);
        let (mut inbound, mut outbound) = (Lane::new(&self.device)?, Lane::new(&self.device)?);
        let mut journeys = Vec::new();
        for array in arrays.iter_mut() {
            journeys.extend(array.start(&team, &self.device, &mut inbound)?);
        }
        let waves = divide(0..range[range.len() - 1], grain, &WAVES);
        let mut waves = waves.into_iter().filter(|wave| !wave.is_empty());
        let mut start_next = |speeds: &[f64], journeys: &mut Vec<_>| -> Result<_> {
            let Some(parts) = waves.next().map(|wave| divide(wave, grain, speeds)) else {
                return Ok(None);
            };
            for array in arrays.iter() {
                journeys.extend(array.scatter(&team, &mut inbound, &parts)?);
            }
            Ok(Some((parts, Mark::of(&inbound.queue)?)))
        };

        let (mut reports, mut taken, mut speed) = (VecDeque::new(), 0, 0.0);
        let mut next = start_next(&self.speeds, &mut journeys)?;
        while let Some((parts, arrival)) = next {
            // Speeds are two waves old, so that no rank waits for the others to report.
            if let Some(report) = (reports.len() > 1).then(|| reports.pop_front()).flatten() {
                self.learn(report)?;
            }
            next = start_next(&self.speeds, &mut journeys)?;
            // The wait must not count against the device's speed.
            arrival.wait()?;
            speed = self.launch(range, group, parts[rank].clone())?.unwrap_or(speed);
            for array in arrays.iter() {
                journeys.extend(array.gather(&team, &mut outbound, &parts)?);
            }
            reports.push_back(
                team.post(Collective::allgather(), (vec![speed], vec![0.0; self.speeds.len()]))?,
            );
            taken += parts[rank].len();
        }

        for array in arrays.iter() {
            journeys.extend(array.reduce(&team, &mut outbound)?);
        }
        reports.into_iter().try_for_each(|report| self.learn(report))?;
        outbound.queue.finish()?;
        journeys.into_iter().try_for_each(Request::wait)?;
        arrays
            .iter_mut()
            .filter(|_| rank == 0)
            .try_for_each(|array| array.hand_back(&self.device))?;
        Ok(taken)
    }

    /// A device that has had no work yet is taken to be as fast as the fastest.
    fn learn(&mut self, report: Request<(Vec<f64>, Vec<f64>)>) -> Result<()> {
        let speeds = report.wait()?.1;
        let fastest = speeds.iter().copied().fold(f64::MIN_POSITIVE, f64::max);
        self.speeds = speeds
            .into_iter()
            .map(|speed| if speed > 0.0 { speed.max(fastest / 100.0) } else { fastest })
            .collect();
        Ok(())
    }

    /// Returns the device's speed, if it had anything to do.
    fn launch(&self, range: &[usize], group: &[usize], own: Range<usize>) -> Result<Option<f64>> {
        if own.is_empty() {
            return Ok(None);
        }
        let (last, mut offsets, mut extents, since) =
            (range.len() - 1, [0; 3], range.to_vec(), Instant::now());
        (offsets[last], extents[last]) = (own.start, own.len());
        // SAFETY: each list has an entry for every dimension, and `run`'s caller vouches for the kernel.
        unsafe {
            self.device.queue.enqueue_nd_range_kernel(
                self.kernel.get(),
                range.len() as u32,
                offsets.as_ptr(),
                extents.as_ptr(),
                group.as_ptr(),
                &[],
            )
        }?
        .wait()?;
        Ok(Some(own.len() as f64 / since.elapsed().as_secs_f64().max(1e-9)))
    }
}
