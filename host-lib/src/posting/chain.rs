//! Operations that run one after another, with no step by the host between them.

use crate::memory::data::sealed::Sink;
use crate::raw::{Operation, post_chain};
use crate::waiting::request::holding;
use crate::{Collective, Element, Failure, Owned, Request, Result, Team};
use dpucoll_common::error;
use std::ops::Range;

/// Some elements of one of a [`Chain`]'s buffers.
#[derive(Clone, Debug)]
pub struct Part {
    buffer: usize,
    range: Option<Range<usize>>,
}

impl Part {
    /// All of the buffer with this index.
    pub fn whole(buffer: usize) -> Self {
        Self { buffer, range: None }
    }

    /// A range of the buffer with this index.
    pub fn of(buffer: usize, range: Range<usize>) -> Self {
        Self { buffer, range: Some(range) }
    }
}

/// Operations over a set of buffers, each starting when the one before has finished.
///
/// ```
/// # if std::env::var_os("DPUCOLL_AGENT").is_none() { return Ok(println!("SKIPPED: it needs `dpucoll run`")) }
/// # use dpucoll::{Chain, Collective, Op, Part, Session};
/// # let team = Session::connect()?.world()?;
/// let (all, share) = (vec![1.0f32; 1024 * team.size() as usize], vec![0.0; 1024]);
/// let buffers = Chain::new(vec![all, share])
///     .then(&team, Collective::reduce_scatter(Op::Sum), Part::whole(0), Part::whole(1))
///     .then(&team, Collective::allgather(), Part::whole(1), Part::whole(0))
///     .post()?
///     .wait()?;
/// assert_eq!(buffers[0][0], team.size() as f32);
/// # Ok::<(), dpucoll::Error>(())
/// ```
pub struct Chain<B> {
    buffers: Vec<B>,
    links: Vec<(Team, Collective, Option<Part>, Part)>,
}

impl<B: Owned + Sink> Chain<B> {
    /// An empty chain over [`Buffer`](crate::Buffer)s or `Vec`s.
    pub fn new(buffers: Vec<B>) -> Self {
        Self { buffers, links: Vec::new() }
    }

    /// Adds an operation. All of a chain's teams must share a session.
    pub fn then(mut self, team: &Team, collective: Collective, input: Part, output: Part) -> Self {
        self.links.push((team.clone(), collective, Some(input), output));
        self
    }

    /// Adds an operation on one buffer.
    pub fn then_in_place(mut self, team: &Team, collective: Collective, buffer: Part) -> Self {
        self.links.push((team.clone(), collective, None, buffer));
        self
    }

    /// Posts every operation, or none. If one fails, the teams of all later ones fail too.
    pub fn post(self) -> Result<Request<Vec<B>>, Failure<Vec<B>>> {
        let Self { mut buffers, links } = self;
        let mut locate = |Part { buffer, range }: &Part| -> Result<_> {
            let all = buffers
                .get_mut(*buffer)
                .ok_or_else(|| error!(InvalidArgument, "the chain has no buffer {buffer}"))?
                .elements_mut();
            let (len, range) = (all.len(), range.clone().unwrap_or(0..all.len()));
            let part = all.get_mut(range.clone()).ok_or_else(|| {
                error!(InvalidArgument, "{range:?} lies outside a buffer of {len}")
            })?;
            Ok((part.as_mut_ptr().cast::<u8>(), part.len()))
        };
        let mut describe = |collective: &Collective,
                            input: &Option<Part>,
                            output: &Part|
         -> Result<Operation> {
            let (operation, (output, len)) =
                (Operation::new(collective.clone(), B::Element::TYPE), locate(output)?);
            Ok(match input.as_ref().map(&mut locate).transpose()? {
                Some((input, input_len)) => operation.input(input, input_len).output(output, len),
                None => operation.in_place(output, len),
            })
        };
        let operations: Result<Vec<_>> = links
            .iter()
            .map(|(team, collective, input, output)| {
                Ok((team, describe(collective, input, output)?))
            })
            .collect();
        #[allow(unsafe_code)]
        // SAFETY: the request keeps the buffers, whose elements do not move with them.
        let posted = operations.and_then(|operations| unsafe { post_chain(&operations) });
        holding(posted, buffers)
    }
}
