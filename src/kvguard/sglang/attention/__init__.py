"""`--attention-backend kvguard`: attention kernels that check each slot that they load."""
