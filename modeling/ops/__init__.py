"""Operations on tensors, each with a reference and faster back ends. Only this package knows about devices."""
