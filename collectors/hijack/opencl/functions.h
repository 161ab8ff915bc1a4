/* Every OpenCL function that the layer calls or hooks, after its slot in the loader's dispatch table.
 *
 *   USED      called by the layer, and not hooked
 *   CUSTOM    hooked by a function named hook_<name>, written out in another file
 *   WATCHED   hooked only with --sanitize, and no row
 *   CALL      a runtime call that returns its status; `after` runs after it
 *   CREATE    a runtime call that returns `result` and gives its status in `error`; likewise
 *   COMMAND   puts work on the device; `describe` runs only on success
 *   MAP       a command that returns a pointer
 *
 * A further column, in the words of watch.c, says what the function asks of memory.
 *
 * Define FUNCTION(slot, type, name, parameters) before including this. Where HOOK_BODIES is defined,
 * define the last four as well. */

#ifndef USED
#define USED FUNCTION
#endif
#ifndef WATCHED
#define WATCHED(slot, type, name, parameters, ...) FUNCTION(slot, type, name, parameters)
#endif
#define CUSTOM FUNCTION
#ifndef HOOK_BODIES
#define CALL(slot, name, parameters, after, ...) FUNCTION(slot, cl_int, name, parameters)
#define CREATE(slot, type, name, parameters, after, ...) FUNCTION(slot, type, name, parameters)
#define COMMAND(slot, name, parameters, blocks, describe, ...) FUNCTION(slot, cl_int, name, parameters)
#define MAP(slot, name, parameters, describe, ...) FUNCTION(slot, void *, name, parameters)
#endif

#define QUEUE (cl_command_queue, queue)
#define CONTEXT (cl_context, context)
#define BLOCKING (cl_bool, blocking)
#define EVENTS (cl_uint, wait_count)(const cl_event *, waits)(cl_event *, event)
#define ERROR (cl_int *, error)
#define QUESTION (cl_uint, question)(size_t, room)(void *, answer)(size_t *, answer_size)
#define DEVICES (cl_uint, device_count)(const cl_device_id *, devices)
#define NOTIFY (build_callback, notify)(void *, user_data)
#define SPAN (size_t, offset)(size_t, size)
#define BOX (const size_t *, origin)(const size_t *, region)
#define TWO_BOXES (const size_t *, other_origin)BOX
#define PITCHES (size_t, row_pitch)(size_t, slice_pitch)
#define TWO_PITCHES (size_t, other_row_pitch)(size_t, other_slice_pitch)PITCHES
#define COPY (cl_mem, source)(cl_mem, target)
#define PATTERN (const void *, pattern)(size_t, pattern_size)
#define IMAGE (cl_bitfield, flags)(const cl_image_format *, format)

/* ---- Queries ---- */

USED(2, cl_int, clGetDeviceIDs,
     (cl_platform_id, platform)(cl_bitfield, type)(cl_uint, room)(cl_device_id *, devices)(cl_uint *, count))
USED(3, cl_int, clGetDeviceInfo, (cl_device_id, device)QUESTION)
USED(39, cl_int, clGetKernelInfo, (cl_kernel, kernel)QUESTION)
USED(43, cl_int, clRetainEvent, (cl_event, event))
USED(44, cl_int, clReleaseEvent, (cl_event, event))
USED(83, cl_int, clSetMemObjectDestructorCallback, (cl_mem, object)(destructor_callback, notify)(void *, user_data))

WATCHED(20, cl_int, clGetMemObjectInfo, (cl_mem, object)QUESTION, BY_RESULT, OBJECT(USE, object))
WATCHED(21, cl_int, clGetImageInfo, (cl_mem, image)QUESTION, BY_RESULT, OBJECT(USE, image))

CUSTOM(8, cl_int, clGetContextInfo, CONTEXT QUESTION)
CUSTOM(12, cl_int, clGetCommandQueueInfo, QUEUE QUESTION)
CUSTOM(42, cl_int, clGetEventInfo, (cl_event, event)QUESTION)
CUSTOM(45, cl_int, clGetEventProfilingInfo, (cl_event, event)QUESTION)
CUSTOM(107, void *, clGetExtensionFunctionAddressForPlatform, (cl_platform_id, platform)(const char *, name))

/* ---- Queues and waits ---- */

CUSTOM(9, cl_command_queue, clCreateCommandQueue, CONTEXT(cl_device_id, device)(cl_bitfield, flags)ERROR)
CUSTOM(123, cl_command_queue, clCreateCommandQueueWithProperties,
       CONTEXT(cl_device_id, device)(const cl_properties *, properties)ERROR)
CUSTOM(10, cl_int, clRetainCommandQueue, QUEUE)
CUSTOM(11, cl_int, clReleaseCommandQueue, QUEUE)
CUSTOM(13, cl_int, clSetCommandQueueProperty, QUEUE(cl_bitfield, flags)(cl_bool, enable)(cl_bitfield *, old_flags))

CALL(46, clFlush, QUEUE, )
CALL(47, clFinish, QUEUE, IF_DONE(note_finish, queue); sweep_after_wait())
CALL(41, clWaitForEvents, (cl_uint, count)(const cl_event *, events),
     IF_DONE(note_events, NULL, count, events, NULL); sweep_after_wait())
CALL(85, clSetUserEventStatus, (cl_event, event)(cl_int, status), )
CALL(62, clEnqueueMarker, QUEUE(cl_event *, event), IF_DONE(note_events, queue, 0, NULL, event))
CALL(63, clEnqueueWaitForEvents, QUEUE(cl_uint, count)(const cl_event *, events),
     IF_DONE(note_events, queue, count, events, NULL))
CALL(64, clEnqueueBarrier, QUEUE, )
CALL(105, clEnqueueMarkerWithWaitList, QUEUE EVENTS, IF_DONE(note_events, queue, wait_count, waits, event))
CALL(106, clEnqueueBarrierWithWaitList, QUEUE EVENTS, IF_DONE(note_events, queue, wait_count, waits, event))

/* ---- Programs ---- */

CREATE(26, cl_program, clCreateProgramWithSource,
       CONTEXT(cl_uint, count)(const char **, sources)(const size_t *, lengths)ERROR, )
CREATE(27, cl_program, clCreateProgramWithBinary,
       CONTEXT DEVICES(const size_t *, lengths)(const unsigned char **, binaries)(cl_int *, statuses)ERROR, )
CREATE(138, cl_program, clCreateProgramWithIL, CONTEXT(const void *, code)(size_t, length)ERROR, )
CALL(30, clBuildProgram, (cl_program, program)DEVICES(const char *, options)NOTIFY, )
CALL(98, clCompileProgram,
     (cl_program, program)DEVICES(const char *, options)(cl_uint, count)(const cl_program *, headers)
     (const char **, header_names)NOTIFY, )
CREATE(99, cl_program, clLinkProgram,
       CONTEXT DEVICES(const char *, options)(cl_uint, count)(const cl_program *, programs)NOTIFY ERROR, )
CREATE(34, cl_kernel, clCreateKernel, (cl_program, program)(const char *, name)ERROR, )
CALL(35, clCreateKernelsInProgram, (cl_program, program)(cl_uint, room)(cl_kernel *, kernels)(cl_uint *, count), )

/* ---- Memory ---- */

CREATE(14, cl_mem, clCreateBuffer, CONTEXT(cl_bitfield, flags)(size_t, size)(void *, host)ERROR,
       track_object(context, result), ONLY_CREATES)
CREATE(146, cl_mem, clCreateBufferWithProperties,
       CONTEXT(const cl_properties *, properties)(cl_bitfield, flags)(size_t, size)(void *, host)ERROR,
       track_object(context, result), ONLY_CREATES)
CREATE(82, cl_mem, clCreateSubBuffer, (cl_mem, buffer)(cl_bitfield, flags)(cl_uint, type)(const void *, part)ERROR, ,
       part_of(call, buffer, type, part))
CREATE(15, cl_mem, clCreateImage2D,
       CONTEXT IMAGE(size_t, width)(size_t, height)(size_t, row_pitch)(void *, host)ERROR,
       track_object(context, result), ONLY_CREATES)
CREATE(16, cl_mem, clCreateImage3D,
       CONTEXT IMAGE(size_t, width)(size_t, height)(size_t, depth)PITCHES(void *, host)ERROR,
       track_object(context, result), ONLY_CREATES)
CREATE(96, cl_mem, clCreateImage, CONTEXT IMAGE(const cl_image_desc *, shape)(void *, host)ERROR,
       track_object(context, result), ONLY_CREATES)
CREATE(147, cl_mem, clCreateImageWithProperties,
       CONTEXT(const cl_properties *, properties)IMAGE(const cl_image_desc *, shape)(void *, host)ERROR,
       track_object(context, result), ONLY_CREATES)
CREATE(124, cl_mem, clCreatePipe,
       CONTEXT(cl_bitfield, flags)(cl_uint, packet_size)(cl_uint, packets)(const intptr_t *, properties)ERROR,
       track_object(context, result), ONLY_CREATES)
CALL(18, clReleaseMemObject, (cl_mem, object), , OBJECT(FREE, object))
WATCHED(17, cl_int, clRetainMemObject, (cl_mem, object), BY_RESULT, OBJECT(RETAIN, object))

#define GL_TEXTURE CONTEXT(cl_bitfield, flags)(cl_uint, target)(cl_int, level)(cl_uint, texture)ERROR
WATCHED(66, cl_mem, clCreateFromGLBuffer, CONTEXT(cl_bitfield, flags)(cl_uint, buffer)ERROR, BY_ERROR, ONLY_CREATES)
WATCHED(67, cl_mem, clCreateFromGLTexture2D, GL_TEXTURE, BY_ERROR, ONLY_CREATES)
WATCHED(68, cl_mem, clCreateFromGLTexture3D, GL_TEXTURE, BY_ERROR, ONLY_CREATES)
WATCHED(69, cl_mem, clCreateFromGLRenderbuffer, CONTEXT(cl_bitfield, flags)(cl_uint, buffer)ERROR, BY_ERROR,
        ONLY_CREATES)
WATCHED(108, cl_mem, clCreateFromGLTexture, GL_TEXTURE, BY_ERROR, ONLY_CREATES)

CUSTOM(126, void *, clSVMAlloc, CONTEXT(cl_bitfield, flags)(size_t, size)(cl_uint, alignment))
CUSTOM(127, void, clSVMFree, CONTEXT(void *, pointer))
/* A program that gives a callback frees the pointers there, with clSVMFree. */
CALL(128, clEnqueueSVMFree,
     QUEUE(cl_uint, count)(void **, pointers)(svm_free_callback, notify)(void *, user_data)EVENTS,
     if (result == CL_SUCCESS && !notify) forget_svm(count, pointers),
     if (!notify) EACH(count, pointers, POINTER(FREE, pointers[i])))

/* ---- Kernels ---- */

WATCHED(38, cl_int, clSetKernelArg, (cl_kernel, kernel)(cl_uint, index)(size_t, size)(const void *, value), BY_RESULT,
        bind(call, kernel, index, size, value))
WATCHED(134, cl_int, clSetKernelArgSVMPointer, (cl_kernel, kernel)(cl_uint, index)(const void *, pointer), BY_RESULT,
        POINTER(BIND, pointer, .value = index, .owner = kernel))
WATCHED(137, cl_kernel, clCloneKernel, (cl_kernel, kernel)ERROR, BY_ERROR, ONLY_CREATES)

COMMAND(59, clEnqueueNDRangeKernel,
        QUEUE(cl_kernel, kernel)(cl_uint, dimensions)(const size_t *, offset)(const size_t *, global)
        (const size_t *, local)EVENTS,
        false, as_kernel(work, kernel, dimensions, global, local), LAUNCH_OF(kernel))
COMMAND(60, clEnqueueTask, QUEUE(cl_kernel, kernel)EVENTS,
        false, as_kernel(work, kernel, 1, &(size_t){1}, &(size_t){1}), LAUNCH_OF(kernel))
COMMAND(61, clEnqueueNativeKernel,
        QUEUE(native_kernel, function)(void *, block)(size_t, size)(cl_uint, count)(const cl_mem *, objects)
        (const void **, places)EVENTS,
        false, as_kernel(work, NULL, 0, NULL, NULL), EACH(count, objects, OBJECT(USE, objects[i])))

/* ---- Transfers ---- */

COMMAND(48, clEnqueueReadBuffer, QUEUE(cl_mem, buffer)BLOCKING SPAN(void *, host)EVENTS,
        blocking, as_transfer(work, OPTAP_DIRECTION_DEVICE_TO_HOST, size), BYTES_OF(READ, buffer, offset, size))
COMMAND(49, clEnqueueWriteBuffer, QUEUE(cl_mem, buffer)BLOCKING SPAN(const void *, host)EVENTS,
        blocking, as_transfer(work, OPTAP_DIRECTION_HOST_TO_DEVICE, size), BYTES_OF(WRITE, buffer, offset, size))
COMMAND(50, clEnqueueCopyBuffer, QUEUE COPY(size_t, source_offset)SPAN EVENTS,
        false, as_transfer(work, OPTAP_DIRECTION_DEVICE_TO_DEVICE, size),
        BYTES_OF(READ, source, source_offset, size); BYTES_OF(WRITE, target, offset, size))
COMMAND(102, clEnqueueFillBuffer, QUEUE(cl_mem, buffer)PATTERN SPAN EVENTS,
        false, as_transfer(work, OPTAP_DIRECTION_FILL, size), BYTES_OF(WRITE, buffer, offset, size))

COMMAND(86, clEnqueueReadBufferRect, QUEUE(cl_mem, buffer)BLOCKING TWO_BOXES TWO_PITCHES(void *, host)EVENTS,
        blocking, as_transfer(work, OPTAP_DIRECTION_DEVICE_TO_HOST, volume(region)), FIRST_BOX(READ, buffer))
COMMAND(87, clEnqueueWriteBufferRect, QUEUE(cl_mem, buffer)BLOCKING TWO_BOXES TWO_PITCHES(const void *, host)EVENTS,
        blocking, as_transfer(work, OPTAP_DIRECTION_HOST_TO_DEVICE, volume(region)), FIRST_BOX(WRITE, buffer))
COMMAND(88, clEnqueueCopyBufferRect, QUEUE COPY TWO_BOXES TWO_PITCHES EVENTS,
        false, as_transfer(work, OPTAP_DIRECTION_DEVICE_TO_DEVICE, volume(region)),
        FIRST_BOX(READ, source); SECOND_BOX(WRITE, target))

COMMAND(51, clEnqueueReadImage, QUEUE(cl_mem, image)BLOCKING BOX PITCHES(void *, host)EVENTS,
        blocking, as_transfer(work, OPTAP_DIRECTION_DEVICE_TO_HOST, image_bytes(image, region)), OBJECT(READ, image))
COMMAND(52, clEnqueueWriteImage, QUEUE(cl_mem, image)BLOCKING BOX PITCHES(const void *, host)EVENTS,
        blocking, as_transfer(work, OPTAP_DIRECTION_HOST_TO_DEVICE, image_bytes(image, region)), OBJECT(WRITE, image))
COMMAND(53, clEnqueueCopyImage, QUEUE COPY TWO_BOXES EVENTS,
        false, as_transfer(work, OPTAP_DIRECTION_DEVICE_TO_DEVICE, image_bytes(source, region)),
        OBJECT(READ, source); OBJECT(WRITE, target))
COMMAND(54, clEnqueueCopyImageToBuffer, QUEUE COPY BOX(size_t, offset)EVENTS,
        false, as_transfer(work, OPTAP_DIRECTION_DEVICE_TO_DEVICE, image_bytes(source, region)),
        OBJECT(READ, source); BYTES_OF(WRITE, target, offset, pixel_bytes(source, region)))
COMMAND(55, clEnqueueCopyBufferToImage, QUEUE COPY(size_t, offset)BOX EVENTS,
        false, as_transfer(work, OPTAP_DIRECTION_DEVICE_TO_DEVICE, image_bytes(target, region)),
        OBJECT(WRITE, target); BYTES_OF(READ, source, offset, pixel_bytes(target, region)))
COMMAND(103, clEnqueueFillImage, QUEUE(cl_mem, image)(const void *, color)BOX EVENTS,
        false, as_transfer(work, OPTAP_DIRECTION_FILL, image_bytes(image, region)), OBJECT(WRITE, image))

MAP(56, clEnqueueMapBuffer, QUEUE(cl_mem, buffer)BLOCKING(cl_bitfield, flags)SPAN EVENTS ERROR,
    as_map(work, buffer, result, flags, size), BYTES_OF(USE, buffer, offset, size))
MAP(57, clEnqueueMapImage,
    QUEUE(cl_mem, image)BLOCKING(cl_bitfield, flags)BOX(size_t *, row_pitch)(size_t *, slice_pitch)EVENTS ERROR,
    as_map(work, image, result, flags, image_bytes(image, region)), OBJECT(USE, image))
COMMAND(58, clEnqueueUnmapMemObject, QUEUE(cl_mem, object)(void *, pointer)EVENTS,
        false, as_unmap(work, object, pointer), OBJECT(USE, object))
COMMAND(104, clEnqueueMigrateMemObjects, QUEUE(cl_uint, count)(const cl_mem *, objects)(cl_bitfield, flags)EVENTS,
        false, as_migration(work, flags, objects_bytes(count, objects)), EACH(count, objects, OBJECT(USE, objects[i])))

COMMAND(129, clEnqueueSVMMemcpy, QUEUE BLOCKING(void *, target)(const void *, source)(size_t, size)EVENTS,
        blocking, as_svm_copy(work, target, source, size),
        optap_note_copy(call, OPTAP_DIRECTION_UNKNOWN, OPTAP_END(target, size), OPTAP_END(source, size)))
COMMAND(130, clEnqueueSVMMemFill, QUEUE(void *, pointer)PATTERN(size_t, size)EVENTS,
        false, as_transfer(work, OPTAP_DIRECTION_FILL, size), POINTER(WRITE, pointer, size))
COMMAND(131, clEnqueueSVMMap, QUEUE BLOCKING(cl_bitfield, flags)(void *, pointer)(size_t, size)EVENTS,
        blocking, as_map(work, NULL, pointer, flags, size), POINTER(USE, pointer, size))
COMMAND(132, clEnqueueSVMUnmap, QUEUE(void *, pointer)EVENTS,
        false, as_unmap(work, NULL, pointer), POINTER(USE, pointer))
COMMAND(139, clEnqueueSVMMigrateMem,
        QUEUE(cl_uint, count)(const void **, pointers)(const size_t *, sizes)(cl_bitfield, flags)EVENTS,
        false, as_migration(work, flags, svm_ranges_bytes(count, pointers, sizes)),
        EACH(count, pointers, POINTER(USE, pointers[i], sizes ? sizes[i] : 0)))

#undef FUNCTION
#undef USED
#undef WATCHED
#undef CUSTOM
#undef CALL
#undef CREATE
#undef COMMAND
#undef MAP
#undef HOOK_BODIES
