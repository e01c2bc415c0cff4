//! MPI's collectives, each blocking, non-blocking and persistent, with `int` and with large counts.

use super::routing::route;
use crate::call::arguments::Shape::{Each, Listed, One, Own, Packed, Typed};
use crate::call::arguments::{Arguments, Side, Width};
use crate::call::{Form, Name, narrowing};

macro_rules! collectives {
    ($($name:ident $blocking:literal $immediate:literal $arguments:tt => $sides:expr, $op:expr, $root:expr;)*) => {$(
        collectives!(@forms $blocking $immediate "" $arguments
            Arguments { name: Name::$name, width: Width::Int, sides: $sides.into(), op: $op, root: $root });
        collectives!(@forms $blocking $immediate "_c" $arguments
            Arguments { name: Name::$name, width: Width::Large, sides: $sides.into(), op: $op, root: $root });
    )*};
    (@forms $blocking:literal $immediate:literal $suffix:literal ($($argument:ident),*) $call:expr) => {
        collectives!(@one "MPI_", $blocking, $suffix, ($($argument,)* communicator), Form::Blocking, communicator, $call,);
        collectives!(@one "MPI_", $immediate, $suffix, ($($argument,)* communicator, request),
            Form::Immediate(place), communicator, $call, place = request);
        collectives!(@one "MPI_", concat!($blocking, "_init"), $suffix, ($($argument,)* communicator, info, request),
            Form::Persistent(place), communicator, $call, place = request);
        collectives!(@one "MPIX_", concat!($blocking, "_init"), $suffix, ($($argument,)* communicator, info, request),
            Form::Persistent(place), communicator, $call, place = request);
    };
    (@one $prefix:literal, $name:expr, $suffix:literal, ($($argument:ident),*), $form:expr, $communicator:ident, $call:expr, $($place:ident = $request:ident)?) => {
        wrap!($prefix, concat!($name, $suffix), ($($argument),*), |host $(, $place = Handles[$request; 1])?| {
            let (call, with_ints) = ($call, |map: &dyn Fn(Word) -> Word| host!($name $(, map($argument))*));
            route($name, $form, $communicator, &call, &|| narrowing::pass(&call, $form, $communicator, &host, &with_ints))
        });
    };
}

// A call sends `n` of type `s` from buffer `from`, and receives `m` of type `r` in buffer `to`.
collectives! {
    Barrier "Barrier" "Ibarrier" () => None, 0, 0;
    Broadcast "Bcast" "Ibcast" (to, m, r, root) => [Side(to, One(m), r); 2], 0, root;
    Allreduce "Allreduce" "Iallreduce" (from, to, m, r, op) => [Side(from, One(m), r), Side(to, One(m), r)], op, 0;
    Reduce "Reduce" "Ireduce" (from, to, m, r, op, root) => [Side(from, One(m), r), Side(to, One(m), r)], op, root;
    ReduceScatter "Reduce_scatter_block" "Ireduce_scatter_block" (from, to, m, r, op)
        => [Side(from, Each(m), r), Side(to, One(m), r)], op, 0;
    ReduceScatterv "Reduce_scatter" "Ireduce_scatter" (from, to, m, r, op)
        => [Side(from, Packed(m), r), Side(to, Own(m), r)], op, 0;
    Allgather "Allgather" "Iallgather" (from, n, s, to, m, r) => [Side(from, One(n), s), Side(to, Each(m), r)], 0, 0;
    Allgatherv "Allgatherv" "Iallgatherv" (from, n, s, to, m, to_places, r)
        => [Side(from, One(n), s), Side(to, Listed(m, to_places), r)], 0, 0;
    Alltoall "Alltoall" "Ialltoall" (from, n, s, to, m, r) => [Side(from, Each(n), s), Side(to, Each(m), r)], 0, 0;
    Alltoallv "Alltoallv" "Ialltoallv" (from, n, from_places, s, to, m, to_places, r)
        => [Side(from, Listed(n, from_places), s), Side(to, Listed(m, to_places), r)], 0, 0;
    Gather "Gather" "Igather" (from, n, s, to, m, r, root) => [Side(from, One(n), s), Side(to, Each(m), r)], 0, root;
    Gatherv "Gatherv" "Igatherv" (from, n, s, to, m, to_places, r, root)
        => [Side(from, One(n), s), Side(to, Listed(m, to_places), r)], 0, root;
    Scatter "Scatter" "Iscatter" (from, n, s, to, m, r, root) => [Side(from, Each(n), s), Side(to, One(m), r)], 0, root;
    Scatterv "Scatterv" "Iscatterv" (from, n, from_places, s, to, m, r, root)
        => [Side(from, Listed(n, from_places), s), Side(to, One(m), r)], 0, root;
    Scan "Scan" "Iscan" (from, to, m, r, op) => [Side(from, One(m), r), Side(to, One(m), r)], op, 0;
    Exscan "Exscan" "Iexscan" (from, to, m, r, op) => [Side(from, One(m), r), Side(to, One(m), r)], op, 0;
    Alltoallw "Alltoallw" "Ialltoallw" (from, n, from_places, s, to, m, to_places, r)
        => [Side(from, Typed(n, from_places), s), Side(to, Typed(m, to_places), r)], 0, 0;
    NeighborAllgather "Neighbor_allgather" "Ineighbor_allgather" (from, n, s, to, m, r)
        => [Side(from, One(n), s), Side(to, Each(m), r)], 0, 0;
    NeighborAllgatherv "Neighbor_allgatherv" "Ineighbor_allgatherv" (from, n, s, to, m, to_places, r)
        => [Side(from, One(n), s), Side(to, Listed(m, to_places), r)], 0, 0;
    NeighborAlltoall "Neighbor_alltoall" "Ineighbor_alltoall" (from, n, s, to, m, r)
        => [Side(from, Each(n), s), Side(to, Each(m), r)], 0, 0;
    NeighborAlltoallv "Neighbor_alltoallv" "Ineighbor_alltoallv" (from, n, from_places, s, to, m, to_places, r)
        => [Side(from, Listed(n, from_places), s), Side(to, Listed(m, to_places), r)], 0, 0;
    NeighborAlltoallw "Neighbor_alltoallw" "Ineighbor_alltoallw" (from, n, from_places, s, to, m, to_places, r)
        => [Side(from, Typed(n, from_places), s), Side(to, Typed(m, to_places), r)], 0, 0;
}
