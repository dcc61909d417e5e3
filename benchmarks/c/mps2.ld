/* Arm's MPS2 board with a Cortex-M4 (AN386). Constants go where a microcontroller has flash. */
MEMORY {
    flash (rx) : ORIGIN = 0, LENGTH = 4M
    ram (rw) : ORIGIN = 0x20000000, LENGTH = 4M
}
SECTIONS {
    .text : { KEEP(*(.vectors)) *(.text*) KEEP(*(.init)) KEEP(*(.fini)) *(.rodata*) } > flash
    .ARM.exidx : { *(.ARM.exidx*) } > flash
    .init_array : { __init_array_start = .; KEEP(*(.init_array*)) __init_array_end = .; } > flash
    .data : { *(.data*) } > ram
    .bss : { __bss_start__ = .; *(.bss*) __bss_end__ = .; } > ram
    end = ALIGN(8);
    __end__ = end;
    stack_top = ORIGIN(ram) + LENGTH(ram);
}
